"""Words what a replica knows of a round of generation, for the progress display.

A replica knows its own responses and tokens. Of the others it knows only what the job's counters
said when it last added to them, so the display costs no message.
"""

from collections.abc import Callable

from hybrid3d.progress import Phase
from hybrid3d.rollout.claims import Claims, Tally
from hybrid3d.rollout.episodes import Episodes


def responses_unit(replicas: int) -> str:
    return "responses" if replicas == 1 else f"responses on 1 of {replicas} replicas"


def generation_details(
    phase: Phase,
    count_tokens: Callable[[], int],
    claims: Claims,
    tally: Tally | None,
    episodes: Episodes,
) -> Callable[[], list[str]]:
    """Return a function that gives the round's figures, and that any thread may call."""
    tokens_before = count_tokens()

    def details() -> list[str]:
        rate = (count_tokens() - tokens_before) / max(phase.seconds, 1e-3)
        figures = [f"{rate:,.0f} tokens/s"]
        if waiting := episodes.count_waiting():
            figures.append(f"{waiting:,} waiting for tools")
        if claims.unclaimed:
            figures.append(f"{claims.unclaimed:,} groups queued")
        if tally and tally.quota.groups > 0:
            figures.append(f"{tally.whole:,}/{tally.quota.groups:,} groups finished in the job")
        return figures

    return details
