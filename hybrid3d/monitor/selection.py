"""Chooses which of a step's groups of responses are most worth reading."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple


class Outline(NamedTuple):
    """What the choice needs to know of a group."""

    source: str
    scores: list[float]  # only the finite ones
    longest: int  # the tokens of its longest response
    failed: bool  # whether a response has no score of its own


def notable_groups(outlines: Sequence[Outline]) -> dict[int, list[str]]:
    """Return the indices of the extremes and of a group of each source, with the reasons.

    The extremes of the score come first, and then the sources, from the rarest on.
    """
    if not outlines:
        return {}
    indices = range(len(outlines))
    highest = [_height(outline) for outline in outlines]
    reasons: dict[int, list[str]] = defaultdict(list)
    if scored := [index for index in indices if outlines[index].scores]:
        reasons[max(scored, key=highest.__getitem__)].append("highest score")
        reasons[min(scored, key=lambda index: _depth(outlines[index]))].append("lowest score")
    if failed := [index for index in indices if outlines[index].failed]:
        reasons[failed[0]].append("a response failed")

    longest = max(indices, key=lambda index: outlines[index].longest)
    covered = {outlines[index].source for index in [*reasons, longest]}
    best_of_source = {
        outlines[index].source: index for index in sorted(indices, key=highest.__getitem__)
    }
    counts = Counter(outline.source for outline in outlines)
    reasons[longest].append("longest response")
    for source in sorted(counts, key=counts.__getitem__):
        if source not in covered:
            reasons[best_of_source[source]].append("best of its source")
    return dict(reasons)


def _height(outline: Outline) -> tuple[float, float]:
    """Rank a group by its best score. Of equals, one that also has a bad response says more."""
    if not outline.scores:
        return float("-inf"), 0
    return max(outline.scores), -min(outline.scores)


def _depth(outline: Outline) -> tuple[float, float]:
    return min(outline.scores), max(outline.scores)


def in_reading_order(outlines: Sequence[Outline]) -> Iterator[tuple[int, list[str]]]:
    """Yield each group's index and why it is notable. The others follow, with no reason."""
    notable = notable_groups(outlines)
    yield from notable.items()
    for index in spread(len(outlines)):
        if index not in notable:
            yield index, []


def spread(count: int) -> Iterator[int]:
    """Yield all indices below `count`, so that those up to any point are about evenly spaced."""
    yield from islice([count - 1, 0], count)
    gaps = deque([(0, count - 1)])
    while gaps:
        start, end = gaps.popleft()
        if end - start > 1:
            middle = (start + end) // 2
            yield middle
            gaps += [(middle, end), (start, middle)]
