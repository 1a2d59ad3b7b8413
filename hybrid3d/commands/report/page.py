"""Writes the report as one HTML file that needs no network."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from hybrid3d.commands.report import charts, comparison
from hybrid3d.commands.report.run import Run
from hybrid3d.commands.report.samples import pick_samples, pick_thumbnails
from hybrid3d.diagnosis.finding import Finding
from hybrid3d.diagnosis.history import History
from hybrid3d.diagnosis.verdict import Verdict, diagnose
from hybrid3d.errors import InputError
from hybrid3d.monitor.excerpts import as_json
from hybrid3d.terminal import printable

SAMPLE_BYTES = 12 * 10**6  # over all runs
THUMBNAIL_SHARE = 0.5  # Thumbnails may add this much to the samples' bytes.
SCRIPTS = "elements.js", "samples.js", "charts.js", "page.js"  # Each uses those before it.


def write_report(folders: Sequence[Path], out: Path | None) -> int:
    """Write the page for these runs, print what looks wrong in them, and return status 0."""
    runs = [Run.read(folder) for folder in folders]
    verdicts = [diagnose(History(run.folder, run.config, run.rows)) for run in runs]
    page = _html(_page_data(runs, verdicts))
    out = out.expanduser() if out else folders[0] / "report.html"
    try:
        out.write_text(page, "utf-8")
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; see --out") from error
    for run, verdict in zip(runs, verdicts, strict=True):
        print(printable(f"{run.folder}:"))
        for line in verdict.lines():
            print(printable(f"  {line}"))
    print(printable(f"wrote {out}"))
    return 0


def _html(data: dict[str, Any]) -> str:
    here = Path(__file__).parent
    code = "\n".join((here / name).read_text("utf-8") for name in SCRIPTS)
    scripts = [
        f'<script type="application/json" id="data">{as_json(data)}</script>',
        f"<script>{get_plotlyjs()}</script>",
        f"<script>{code}</script>",
    ]
    return (here / "page.html").read_text("utf-8").replace("<!-- scripts -->", "\n".join(scripts))


def _page_data(runs: Sequence[Run], verdicts: Sequence[Verdict]) -> dict[str, Any]:
    budget = SAMPLE_BYTES // max(1, sum(run.has_responses for run in runs))
    named = zip(comparison.run_names(runs), runs, verdicts, strict=True)
    metrics = [each.metric for verdict in verdicts for each in verdict.findings if each.metric]
    return {
        "runs": [_describe_run(name, run, verdict, budget) for name, run, verdict in named],
        "scores": comparison.validation_scores(runs),
        "differences": comparison.config_differences(runs),
        "curves": charts.curves(runs, metrics),
        "costs": charts.costs(runs),
    }


def _describe_run(name: str, run: Run, verdict: Verdict, budget: int) -> dict[str, Any]:
    samples = None
    if run.has_responses:
        steps = [each.step for each in verdict.findings if each.step is not None]
        samples = pick_samples(run, budget, steps)._asdict()
        samples["thumbnails"] = pick_thumbnails(
            run, samples["steps"], int(THUMBNAIL_SHARE * budget)
        )
    return {
        "name": name,
        "about": printable(f"{run.folder}: {run.config.model.path}, up to step {run.last_step}"),
        "last_step": run.last_step,
        "findings": [_describe_finding(each) for each in verdict.findings],
        "summary": verdict.summary,
        "checked": verdict.checked,
        "unchecked": verdict.unchecked,
        "samples": samples,
    }


def _describe_finding(finding: Finding) -> dict[str, Any]:
    return {
        "title": finding.title,
        "evidence": finding.evidence,
        "advice": finding.advice,
        "overrides": shlex.join(finding.overrides),  # as a shell needs them
        "step": finding.step,
        "metric": finding.metric,
    }
