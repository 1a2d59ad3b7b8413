"""A metric's values by step, with their levels and their noise."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PART = 30  # Noise is measured in parts of about this many steps, since it changes over a run.
KEPT = 0.8  # Only this share of a part's changes counts, so that a fault does not pass for noise.
KEPT_RMS = 0.662  # This is the root mean square of that share of a standard normal variable.
NEARBY = 12  # The noise at one place is that of this many steps before it.
LONG = 100  # A longer curve also shows noise that lasts for several steps.


class Stretch(NamedTuple):
    """Consecutive steps in which something held, and a metric's median over them."""

    first: int
    last: int
    level: float
    ongoing: bool

    @property
    def when(self) -> str:
        if self.first == self.last:
            return f"at step {self.first}"
        if self.ongoing:
            return f"from step {self.first} on"
        return f"in steps {self.first} to {self.last}"


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    values: np.ndarray  # All of them are finite.
    # These bounds are known from the way that the metric is measured.
    least_noise: float = 0.0
    most_noise: float = np.inf

    def __len__(self) -> int:
        return len(self.steps)

    def __neg__(self) -> "Curve":
        return replace(self, values=-self.values)

    def between(self, first: float, last: float = np.inf) -> "Curve":
        kept = (first <= self.steps) & (self.steps <= last)
        return replace(self, steps=self.steps[kept], values=self.values[kept])

    @property
    def early(self) -> float:
        """The median of the first 3 to 10 values, of which a longer run has more."""
        return float(np.median(self.values[: np.clip(len(self) // 20, 3, 10)]))

    @property
    def recent(self) -> float:
        """The median of the last 3 to 7 values, of which a longer run has more."""
        return float(np.median(self.values[-np.clip(len(self) // 6, 3, 7) :]))

    @cached_property
    def noise(self) -> float:
        """The standard deviation of a value about the curve's trend."""
        return float(np.clip(self._measured_noise, self.least_noise, self.most_noise))

    @cached_property
    def cautious_noise(self) -> np.ndarray:
        """The noise to judge each value by, which is more for a short curve or at a rough place."""
        noise = np.full(len(self), self._measured_noise * (1 + 3 / len(self)))
        if len(self) > 2 * NEARBY:
            nearby = _spread(sliding_window_view(np.diff(self.values), NEARBY)) / np.sqrt(2)
            nearby = np.pad(nearby[:-1], (NEARBY + 1, 0), "edge")
            so_far = np.sqrt(np.cumsum(nearby**2) / np.arange(1, len(self) + 1))
            noise = np.clip(noise, None, 2.5 * so_far)  # Later turmoil must not hide its own start.
            noise = np.maximum(noise, 0.8 * nearby)
        return np.clip(noise, self.least_noise, self.most_noise)

    @cached_property
    def _measured_noise(self) -> float:
        if len(self) < 6:
            return 0.0
        quick = self._noise_at(1)
        slow = self._noise_at(min(12, len(self) // 25)) if len(self) > LONG else quick
        return float(np.clip(slow, quick, 2.3 * quick))  # Any more is a trend or a fault.

    def _noise_at(self, lag: int) -> float:
        """Estimate the noise from the changes over `lag` steps."""
        changes = self.values[lag:] - self.values[:-lag]
        count = max(1, len(changes) // max(PART, 8 * lag))
        parts = changes[len(changes) % count :].reshape(count, -1)
        return float(np.quantile(_spread(parts), 0.75) / np.sqrt(2))

    def stretch(self, holds: np.ndarray, least: int = 3) -> Stretch | None:
        """Return the latest stretch in which a condition held in `least` steps or more.

        `holds` has a flag for each value. One step without it does not end a stretch.
        """
        found = np.flatnonzero(holds)
        for run in reversed(np.split(found, np.flatnonzero(np.diff(found) > 2) + 1)):
            if len(run) >= least:
                first, last = int(self.steps[run[0]]), int(self.steps[run[-1]])
                level = float(np.median(self.values[run]))
                return Stretch(first, last, level, ongoing=bool(run[-1] >= len(self) - 2))
        return None

    def since(self, threshold: float) -> int:
        """Return the step from which the values have, on the whole, been above a threshold."""
        signs = np.sign(self.values - threshold)
        return int(self.steps[np.argmax(np.cumsum(signs[::-1])[::-1])])


def _spread(changes: np.ndarray) -> np.ndarray:
    """Estimate the standard deviation of each row of changes, leaving out its largest."""
    sizes = np.sort(np.abs(changes - np.median(changes, axis=1, keepdims=True)))
    kept = sizes[:, : round(KEPT * sizes.shape[1])]
    return np.sqrt(np.mean(kept**2, axis=1)) / KEPT_RMS
