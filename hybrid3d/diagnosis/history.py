"""A run's metrics as curves."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import cached_property
from math import isfinite, lcm, sqrt
from pathlib import Path
from typing import Any

import numpy as np

from hybrid3d.config import Config
from hybrid3d.diagnosis.curve import Curve
from hybrid3d.diagnosis.finding import CannotTell
from hybrid3d.runs.best import read_scorings
from hybrid3d.runs.folder import is_held_out_mean

SCORE = "critic/score/mean"
LARGEST_SET = 1000  # An accuracy is taken to be at least as noisy as one over this many answers.
LOSS_NOISE, REWARD_NOISE = 0.01, 0.03  # Other held-out figures vary by this share at least.


class History:
    """`rows` are the lines of metrics.jsonl in the run's `folder`."""

    def __init__(
        self, folder: Path, config: Config, rows: Iterable[Mapping[str, Any]], total_steps: int = 0
    ) -> None:
        self.folder, self.config = folder, config
        self.total_steps = total_steps or config.trainer.total_training_steps or 0  # 0 is unknown.
        self._rows = list(rows)
        self.names = sorted(set[str]().union(*self._rows))
        self._columns: dict[str, dict[int, float | None]] = {}

    @cached_property
    def is_supervised(self) -> bool:
        """Whether the run learns from given rows, as SFT and DPO do, and samples nothing."""
        return "train/loss" in self.names or "val/loss" in self.names

    @property
    def is_dpo(self) -> bool:
        return "train/chosen_log_prob" in self.names

    @property
    def responses_per_step(self) -> int:
        return self.config.data.train_batch_size * self.config.rollout.n

    def column(self, name: str) -> dict[int, float | None]:
        """Return a metric by step, with None where it was logged as NaN or infinite."""
        if name not in self._columns:
            logged = ((row["step"], row[name]) for row in self._rows if name in row)
            self._columns[name] = {step: _finite(value) for step, value in logged}
        return self._columns[name]

    def find(self, name: str) -> Curve | None:
        """Return the curve of a metric's finite values, or None if it has none."""
        points = {step: value for step, value in self.column(name).items() if value is not None}
        return Curve(np.array(list(points)), np.array(list(points.values()))) if points else None

    def curve(self, name: str, least: int = 1) -> Curve:
        """Return a metric's curve, or raise `CannotTell` if it has fewer than `least` values."""
        if (curve := self.find(name)) is None:
            raise CannotTell(f"{name} was not logged")
        if len(curve) < least:
            raise CannotTell(f"it takes {least} steps")
        return curve

    def beside(self, curve: Curve, name: str, missing: float = 0.0) -> np.ndarray:
        """Return another metric's values at the steps of a curve."""
        values = map(self.column(name).get, curve.steps.tolist())
        return np.array([missing if value is None else value for value in values])

    def reward(self, least: int = 1) -> Curve:
        """Return the mean reward, whose noise is at least what one response can change."""
        curve = self.curve(SCORE, least)
        ranges = self.beside(curve, "critic/score/max") - self.beside(curve, "critic/score/min")
        one_response = np.quantile(ranges, 0.9) / self.responses_per_step
        return Curve(curve.steps, curve.values, float(one_response))

    @cached_property
    def held_out(self) -> dict[str, Curve]:
        """Each held-out figure by its metric's name. A loss is negated, so that higher is better.

        Only the validations count that were scored as the latest was, and that scored everything.
        """
        scorings = read_scorings(self.folder)
        latest = scorings[max(scorings, key=int)] if scorings else None
        left_out = {int(step) for step, scoring in scorings.items() if scoring != latest}
        left_out |= set(self.unscored)
        curves = {}
        for name in filter(_is_held_out, self.names):
            if (curve := self.find(name)) is None:
                continue
            kept = ~np.isin(curve.steps, list(left_out))
            if kept.any():
                values = curve.values[kept] * (-1 if name == "val/loss" else 1)
                curves[name] = Curve(curve.steps[kept], values, *_held_out_noise(name, values))
        return curves

    @cached_property
    def unscored(self) -> dict[int, int]:
        """The number of held-out responses without a score, at each step that had any."""
        counts: dict[int, int] = defaultdict(int)
        for name in self.names:
            if name.startswith("val-aux/") and name.endswith("/unscored/count"):
                for step, count in self.column(name).items():
                    counts[step] += int(count or 0)
        return {step: count for step, count in counts.items() if count}


def is_accuracy(name: str) -> bool:
    return name == "val/accuracy" or "/acc/" in name


def _finite(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and isfinite(value) else None


def _is_held_out(name: str) -> bool:
    return is_held_out_mean(name) or name in ("val/loss", "val/accuracy")


def _held_out_noise(name: str, values: np.ndarray) -> tuple[float, float]:
    """Return bounds on the noise of a held-out figure, which has few values to show its own."""
    if name == "val/loss":
        return LOSS_NOISE * float(np.median(np.abs(values))), np.inf
    if not is_accuracy(name) or values.min() < 0 or values.max() > 1:
        return REWARD_NOISE * float(np.abs(values).max()), np.inf
    count = _answers_behind(values)
    share = float(np.clip(values.mean(), 1 / count, 1 - 1 / count))
    noise = sqrt(share * (1 - share) / count)
    if count < LARGEST_SET:
        return noise, 1.5 * noise
    # The set's size is unknown. The changes among few values are mostly their trend, not noise.
    return noise, noise * float(np.clip(len(values) / 4, 1.5, 5))


def _answers_behind(accuracies: np.ndarray) -> int:
    """Return the fewest answers of which all these accuracies can be shares, from 10 to 1,000."""
    count = 1
    for value in np.unique(accuracies):
        fraction = Fraction(value).limit_denominator(LARGEST_SET)
        count = lcm(count, fraction.denominator)
        if abs(fraction - value) > 1e-9 or count > LARGEST_SET:
            return LARGEST_SET
    return max(count, 10)
