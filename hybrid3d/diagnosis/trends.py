"""Tells whether a curve, on which higher is better, has fallen or risen by more than its noise."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybrid3d.diagnosis.curve import Curve

LEAST_FALL = 1.5  # Healthy runs wander, so a fall must exceed chance by this many times the noise.
LONE_STEP = 3.0  # One batch may be unusual, so a single step needs this many more.


class Fall(NamedTuple):
    high: float
    low: float
    step: int  # This is the first step that was clearly worse.
    recovered: int | None  # From this step on it was about as good as before.


def _widths(count: int) -> Iterator[int]:
    """Yield the numbers of steps to average over, up to a third of `count`."""
    width = 1
    while width <= max(1, count // 3):
        yield width
        width = max(width + 1, round(width * 1.6))


def _means(values: np.ndarray, width: int) -> np.ndarray:
    """Return the mean of each window of this width, by the window's first index."""
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[width:] - sums[:-width]) / width


def _chance(count: int, width: int) -> float:
    """Return how far, in units of the noise, the most extreme mean of this width is by chance."""
    return np.sqrt(max(6, 2 * np.log(count / width) + 1) / width)


def _best_before(curve: Curve, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find for each index the best earlier ones of these values of a curve.

    Return a level that they were surely above, their mean, and the index after them.
    """
    count, noise = len(curve), curve.cautious_noise
    sure, means = np.full(count, -np.inf), np.zeros(count)
    for width in _widths(2 * count):
        mean = _means(values, width)[:-1]
        bound = mean - _chance(count, width) * noise[: len(mean)]
        bound[1:] -= LONE_STEP / width * (noise[1 : len(mean)] - curve.least_noise)
        better = np.flatnonzero(bound > sure[width:])
        sure[better + width], means[better + width] = bound[better], mean[better]
    best = np.maximum.accumulate(sure)
    ends = np.maximum.accumulate(np.where(sure == best, np.arange(count), 0))
    return best, means[ends], ends


def _without_lone_steps(values: np.ndarray) -> np.ndarray:
    """Replace each value but the first and the last by the median of it and its neighbours."""
    padded = np.pad(values, 1, "edge")
    return np.median([padded[:-2], values, padded[2:]], axis=0)


def find_fall(curve: Curve, least: float, of_batches: bool) -> Fall | None:
    """Return the deepest fall below an earlier level, or a later one if it has recovered from that.

    A fall counts if it is larger than `least`, and than noise can explain. Values `of_batches`
    come from other rows in each step, so one bad step between good ones is not a fall.
    """
    if len(curve) < 2:
        return None
    values = _without_lone_steps(curve.values) if of_batches else curve.values
    sure, high, ends = _best_before(curve, values)
    lone_step = LONE_STEP if of_batches else 0.0
    worst, lowest = 0.0, slice(0)
    for width in _widths(len(curve)):
        low = _means(values, width)
        margin = _chance(len(curve), width) + LEAST_FALL + lone_step / width**1.5
        excess = sure[: len(low)] - low - margin * curve.cautious_noise[: len(low)]
        excess[high[: len(low)] - low <= least] = 0
        if excess[start := int(excess.argmax())] > worst:
            worst, lowest = excess[start], slice(start, start + width)
    if worst <= 1e-9 * np.abs(curve.values).max():
        return None
    fall = _describe(
        Curve(curve.steps, values), float(high[lowest.start]), int(ends[lowest.start]), lowest
    )
    if fall.recovered is None:
        return fall
    return find_fall(curve.between(fall.recovered), least, of_batches) or fall


def _describe(curve: Curve, high: float, after_high: int, lowest: slice) -> Fall:
    """Find where a fall began and ended, given the level before it and its lowest steps."""
    low = float(np.median(curve.values[lowest]))
    is_low = curve.values < high - 0.3 * (high - low)
    signs = np.where(is_low, 1, -1)
    backwards = np.cumsum(signs[after_high : lowest.stop][::-1])
    start = lowest.stop - 1 - int(backwards.argmax())
    while start > 1 and is_low[start - 1]:
        start -= 1
    end = start + 1 + int(np.cumsum(signs[start:]).argmax())
    recovered = int(curve.steps[end]) if end < len(curve) - 1 else None
    return Fall(high, low, int(curve.steps[start]), recovered)


def has_risen(curve: Curve, errors: float = 2.5, least: float = 1.0) -> bool:
    """Tell whether the curve's last third is better than its start.

    The gain must exceed `errors` standard errors, and `least` times the noise.
    """
    last = max(1, len(curve) // 3)
    end = curve.values[-last:].mean()
    for width in _widths(len(curve)):
        margin = max(least, errors * np.sqrt(1 / width + 1 / last))
        if width < last:  # A short start is more often low by chance.
            margin += 0.75
        gain = end - curve.values[:width].mean()
        if gain > margin * curve.noise + 1e-9 * abs(end):
            return True
    return False


def best_level(curve: Curve) -> float:
    """Return the highest mean over 5 steps, or over a fifth of a shorter curve."""
    return float(_means(curve.values, int(np.clip(len(curve) // 5, 1, 5))).max())
