"""Validation's metrics under verl's names, and pass@k."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from math import comb, isfinite
from statistics import fmean
from typing import Any

import numpy as np

from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.monitor.episodes import episode_metrics

BOOTSTRAP_DRAWS, BOOTSTRAP_SEED = 1000, 42


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the entries of a reward's dict that are finite numbers, as floats."""
    return {k: float(v) for k, v in values.items() if isinstance(v, int | float) and isfinite(v)}


def validation_metrics(trajectories: Sequence[Trajectory], n: int) -> dict[str, float]:
    """Return verl's `val-core/` and `val-aux/` metrics for each data source and reward key.

    Each statistic, such as mean@n or pass@k, is computed over a prompt's `n` responses, and then
    averaged over prompts. A response whose reward timed out counts as wrong, as does a failed
    episode.
    """
    known = {(each.prompt.data_source, key) for each in trajectories for key in each.reward.logged}

    def values_of(each: Trajectory) -> dict[str, Any]:
        defaults: dict[str, Any] = {"timed_out": False}
        if each.reward.timed_out or each.failed:
            defaults |= {"acc": 0, "pred": f"no answer {id(each)}"}  # which no other shares
        own = {k: v for k, v in defaults.items() if (each.prompt.data_source, k) in known}
        return own | each.reward.logged | {"reward": 0.0 if each.failed else each.score}

    found: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for (_, source), members in groupby(trajectories, lambda t: (t.group, t.prompt.data_source)):
        group = [(numbers(values), values.get("pred")) for values in map(values_of, members)]
        for key in dict.fromkeys(key for values, _ in group for key in values):
            column, answers = zip(*((v[key], a) for v, a in group if key in v), strict=True)
            for name, value in _statistics(np.array(column), answers, n):
                found[source, key, name].append(value)

    metrics = episode_metrics(trajectories, validation=True)
    for (source, key, name), values in found.items():
        main = "acc" if (source, "acc", f"mean@{n}") in found else "reward"
        if key != main and name.startswith("pass@"):
            continue
        kinds = "mean", "best", "maj", "pass"
        core = key == main and name.split("/")[0] in (f"{kind}@{n}" for kind in kinds)
        metrics[f"val-{'core' if core else 'aux'}/{source}/{key}/{name}"] = fmean(values)
    return metrics


def pass_at(k: int, values: Sequence[float]) -> float:
    """Return the expected best of `k` values drawn without replacement.

    For values of 0 and 1 this is the unbiased estimate of pass@k of Chen et al. (2021).
    """
    k = min(k, count := len(values))
    return sum(comb(i, k - 1) / comb(count, k) * value for i, value in enumerate(sorted(values)))


def _statistics(values: np.ndarray, answers: Sequence[Any], n: int) -> Iterator[tuple[str, float]]:
    """Yield the name and value of each statistic (mean@n, pass@k, ...) of one prompt's values.

    As in verl, best@k, worst@k and maj@k are bootstrapped by sampling with replacement.
    """
    yield f"mean@{n}", float(values.mean())
    if n == 1:
        return
    yield f"std@{n}", float(values.std())
    kinds = np.unique([str(answer) for answer in answers], return_inverse=True)[1]
    yield "pass@1", float(values.mean())
    for k in sorted({2**power for power in range(1, n.bit_length())} | {n}):
        yield f"pass@{k}", pass_at(k, values.tolist())
        draws = np.random.default_rng(BOOTSTRAP_SEED).integers(
            len(values), size=(BOOTSTRAP_DRAWS, k)
        )
        picks = {"best": values[draws].max(axis=1), "worst": values[draws].min(axis=1)}
        if None not in answers:
            votes = (kinds[draws][:, :, None] == kinds[draws][:, None, :]).sum(axis=2)
            picks["maj"] = values[draws[np.arange(BOOTSTRAP_DRAWS), votes.argmax(axis=1)]]
        for name, picked in picks.items():
            yield f"{name}@{k}/mean", float(picked.mean())
            yield f"{name}@{k}/std", float(picked.std())
