"""Runs all checks on a run's history, and says what they found and what they could not tell."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from hybrid3d.diagnosis import learning, responses, scoring, speed, stability
from hybrid3d.diagnosis.finding import CannotTell, Finding
from hybrid3d.diagnosis.history import History


class Check(NamedTuple):
    words: str
    find: Callable[[History], Finding | None]
    needs_responses: bool = True
    explained_by: tuple[str, ...] = ()  # After a finding of these kinds, its advice would mislead.


# A check comes after those that explain it.
CHECKS = [
    Check("responses without a score", scoring.failing_reward),
    Check("NaN in a loss or a gradient", stability.not_finite, needs_responses=False),
    Check("failing tools", responses.failing_tools),
    Check(
        "groups without a signal",
        scoring.no_signal,
        explained_by=("failing_reward", "failing_tools"),
    ),
    Check(
        "updates that change nothing",
        stability.no_updates,
        needs_responses=False,
        explained_by=("failing_reward", "no_signal"),
    ),
    Check(
        "a collapse",
        learning.collapse,
        needs_responses=False,
        explained_by=("failing_reward", "failing_tools"),
    ),
    Check(
        "growing swings",
        stability.swings,
        needs_responses=False,
        explained_by=("collapse", "failing_reward", "failing_tools"),
    ),
    Check("a reward that pays for wrong answers", learning.hacked_reward),
    Check("exploding gradients", stability.exploding_gradients, needs_responses=False),
    Check("updates that are too large", stability.large_updates),
    Check("a runaway KL", stability.kl_runaway),
    Check("a collapse of entropy", stability.entropy_collapse),
    Check("an explosion of entropy", stability.entropy_explosion),
    Check("drift between the engines", stability.engines_drift),
    Check("a critic that does not learn", stability.weak_critic),
    Check(
        "a worse held-out score",
        learning.held_out_worse,
        needs_responses=False,
        explained_by=("collapse",),
    ),
    Check("a gain on training rows alone", learning.held_out_flat, needs_responses=False),
    Check("responses that are cut off", responses.cut_off),
    Check("responses that shrink", responses.length_collapse),
    Check("responses that grow for nothing", responses.length_explosion, explained_by=("cut_off",)),
    Check("tools that are no longer called", responses.abandoned_tools),
    Check(
        "no improvement",
        learning.not_improving,
        needs_responses=False,
        explained_by=(
            "failing_reward",
            "failing_tools",
            "not_finite",
            "no_signal",
            "no_updates",
            "collapse",
            "entropy_collapse",
        ),
    ),
    Check("held-out responses without a score", scoring.held_out_unscored),
    Check("a slow reward", speed.slow_reward, explained_by=("failing_reward",)),
    Check("a long tail of generation", speed.long_tail),
    Check("time in validation and saving", speed.slow_pauses, needs_responses=False),
    Check(
        "a slowdown",
        speed.slowdown,
        needs_responses=False,
        explained_by=("failing_reward", "slow_reward", "length_collapse"),
    ),
    Check("growing host memory", speed.memory_leak, needs_responses=False),
]


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    checked: list[str]
    unchecked: list[str]  # Each names a check, and why it could not be made.

    @property
    def summary(self) -> str:
        if count := len(self.findings):
            return "One thing looks wrong." if count == 1 else f"{count} things look wrong."
        total = len(self.checked) + len(self.unchecked)
        return (
            f"Nothing looks wrong in the {len(self.checked)} of {total} checks that could be made."
        )

    def lines(self) -> list[str]:
        """Return the findings as text, or else what was checked and what was not."""
        if self.findings:
            return [line for finding in self.findings for line in finding.lines()]
        lines = [self.summary, f"  Checked for: {'; '.join(self.checked) or 'nothing'}."]
        return lines + [f"  Not checked for {each}." for each in self.unchecked]


def diagnose(history: History) -> Verdict:
    verdict = Verdict([], [], [])
    for check in CHECKS:
        if check.needs_responses and history.is_supervised:
            continue
        try:
            finding = check.find(history)
        except CannotTell as reason:
            verdict.unchecked.append(f"{check.words}: {reason}")
            continue
        verdict.checked.append(check.words)
        causes = [each for each in verdict.findings if each.kind in check.explained_by]
        if finding and not any(_explains(cause, finding, history) for cause in causes):
            verdict.findings.append(finding)
    # The earliest finding is likely the cause of the others.
    verdict.findings.sort(key=lambda each: inf if each.step is None else each.step)
    return verdict


def _explains(cause: Finding, effect: Finding, history: History) -> bool:
    """Tell whether two faults began at about the same time, or either has been there all along."""
    if cause.step is None or effect.step is None:
        return True
    test_freq = history.config.trainer.test_freq
    return abs(cause.step - effect.step) <= max(5, 0.25 * effect.step, test_freq)
