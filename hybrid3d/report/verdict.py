"""Gives the page a run's findings as structured data."""

from dataclasses import dataclass

from hybrid3d.report.findings import RULES, without_findings
from hybrid3d.report.run import Run


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    evidence: str
    advice: str
    overrides: tuple[str, ...] = ()
    step: int | None = None
    metric: str | None = None


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    summary: str
    checked: list[str]
    unchecked: list[str]

    def lines(self) -> list[str]:
        """Return what the command prints for the run."""
        lines = [f"{each.title} {each.evidence} {each.advice}" for each in self.findings]
        return lines or [self.summary]


def verdict_of(run: Run) -> Verdict:
    findings = []
    kinds = {rule.__name__.strip("_"): rule for rule in RULES}
    for kind, rule in kinds.items():
        if text := rule(run):
            title, _, rest = text.replace(", though", ": though", 1).partition(": ")
            evidence, _, advice = rest.partition(". ")
            findings.append(Finding(kind, f"{title}:", f"{evidence}.", advice))
    checked = [kind.replace("_", " ") for kind in kinds]
    return Verdict(findings, without_findings(run), checked, [])
