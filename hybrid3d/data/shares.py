"""Takes turns among files so that each has its share of the prompts, at every moment."""

from collections.abc import Sequence
from fractions import Fraction
from math import lcm


def next_turns(weights: Sequence[float], taken: Sequence[int], count: int) -> list[int]:
    """Return the files of the next `count` prompts, after each file has had `taken` turns.

    This is Tijdeman's solution of the chairman assignment problem (1980): of the files that are
    far enough behind their share, it takes the one that would be the first to fall too far behind.
    Each file's count then always differs from its share by less than one prompt.
    """
    parts = _whole_numbers(weights)
    files = [file for file, part in enumerate(parts) if part]
    if len(files) == 1:
        return files * count
    whole = sum(parts)
    slack = 2 * len(files) - 2  # The bound on the difference is 1 - 1 / slack.
    common = lcm(*(parts[file] for file in files))
    counts = list(taken)

    def deadline(file: int) -> int:
        return (slack * (counts[file] + 1) - 1) * (common // parts[file])

    turns = []
    first = sum(taken) + 1
    for turn in range(first, first + count):
        behind = (f for f in files if slack * (parts[f] * turn - counts[f] * whole) >= whole)
        chosen = min(behind, key=deadline)
        counts[chosen] += 1
        turns.append(chosen)
    return turns


def _whole_numbers(weights: Sequence[float]) -> list[int]:
    """Return integers in the ratio of the weights as they were written, so 0.1 is a tenth."""
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = lcm(*(each.denominator for each in fractions))
    return [int(each * scale) for each in fractions]
