"""Validation's metrics under verl's names, and pass@k."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from math import comb, nan
from statistics import fmean
from typing import Any

import numpy as np

from hybrid3d.batch.trajectory import Trajectory, numbers
from hybrid3d.config.schema import Agent, Reward
from hybrid3d.monitor.episodes import episode_metrics

BOOTSTRAP_DRAWS, BOOTSTRAP_SEED = 1000, 42
UNSCORED = "unscored/count"


def validation_metrics(trajectories: Sequence[Trajectory], n: int) -> dict[str, float]:
    """Return verl's `val-core/` and `val-aux/` metrics for each data source and reward key.

    Each statistic, such as mean@n or pass@k, is computed over a prompt's `n` responses, and then
    averaged over prompts. A response without a true score counts as wrong, whatever the cause.
    """
    by_source = defaultdict(list)
    for each in trajectories:
        by_source[each.prompt.data_source].append(each)
    scores = [each.score for each in trajectories if each.has_true_score]
    metrics = episode_metrics(trajectories, validation=True)
    for source, members in by_source.items():
        unscored = sum(not each.has_true_score for each in members)
        if unscored < len(members):
            wrong = _wrong_answer(members)
        else:
            wrong = {"acc": 0.0, "reward": min([0.0, *scores])}
        metrics |= _source_metrics(source, members, wrong, n)
        if unscored:
            metrics[f"val-aux/{source}/{UNSCORED}"] = unscored
        if not scores:  # A reward of 0 might be above all true ones, and pass for the best step.
            unknown = f"val-aux/{source}/reward/"
            metrics = {name: x for name, x in metrics.items() if not name.startswith(unknown)}
            metrics[f"val-core/{source}/reward/mean@{n}"] = nan
    return metrics


def count_unscored(metrics: Mapping[str, Any]) -> int:
    """Return how many of a validation's responses had no true score, over all data sources."""
    counts = (x for name, x in metrics.items() if fnmatchcase(name, f"val-aux/*/{UNSCORED}"))
    return int(sum(counts))


def validation_problem(
    trajectories: Sequence[Trajectory], reward: Reward, agent: Agent
) -> str | None:
    """Return why a job that only validates must end with an error, or None if it need not."""
    for each in trajectories:
        if each.reward.error and reward.on_error == "stop":
            return each.reward.error
        if each.reward.timed_out and reward.on_timeout == "stop":
            limit = f"reward.timeout={reward.timeout} s"
            return f"the reward took over {limit} on {each.prompt.where}"
        if each.episode and each.failed and agent.on_failure == "stop":
            return f"the agent failed on {each.prompt.where}: {each.episode.failure}"
    if not any(each.has_true_score for each in trajectories):
        return f"none of the {len(trajectories)} validation responses got a score"
    return None


def _true_values(trajectory: Trajectory) -> dict[str, Any]:
    return trajectory.reward.logged | {"reward": trajectory.score}


def _wrong_answer(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """Return the values that a response without a score is counted with, among these responses.

    It has `acc`, and each number that all scored responses have. Each is 0, or else the lowest that
    any of them has, so that failing never pays better than being wrong.
    """
    scored = [_true_values(each) for each in trajectories if each.has_true_score]
    lowest: dict[str, float] = {}
    for values in scored:
        for key, value in numbers(values).items():
            lowest[key] = min(lowest.get(key, 0.0), value)
    return {
        key: value
        for key, value in lowest.items()
        if key == "acc" or all(key in values for values in scored)
    }


def _source_metrics(
    source: str, trajectories: Sequence[Trajectory], wrong: dict[str, float], n: int
) -> dict[str, float]:
    """Return the metrics of one data source, in which `wrong` stands for a missing score."""
    has_timeouts = any(each.reward.timed_out for each in trajectories)
    has_votes = any("pred" in each.reward.details for each in trajectories if each.has_true_score)

    def values_and_vote(each: Trajectory) -> tuple[dict[str, float], Any]:
        if each.has_true_score:
            values = numbers(_true_values(each))
            vote = each.reward.details.get("pred")
        else:
            values = dict(wrong)
            vote = f"no answer {id(each)}" if has_votes else None  # No other response shares it.
        if "acc" in wrong:
            values.setdefault("acc", wrong["acc"])
        if has_timeouts:
            values["timed_out"] = float(each.reward.timed_out)
        return values, vote

    found: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _, members in groupby(trajectories, lambda each: each.group):
        group = list(map(values_and_vote, members))
        for key in dict.fromkeys(key for values, _ in group for key in values):
            column, answers = zip(*((v[key], a) for v, a in group if key in v), strict=True)
            for name, value in _statistics(np.array(column), answers, n):
                found[key, name].append(value)

    metrics = {}
    main = "acc" if "acc" in wrong else "reward"
    core_names = [f"{kind}@{n}" for kind in ("mean", "best", "maj", "pass")]
    for (key, name), values in found.items():
        if key != main and name.startswith("pass@"):
            continue
        is_core = key == main and name.split("/")[0] in core_names
        metrics[f"val-{'core' if is_core else 'aux'}/{source}/{key}/{name}"] = fmean(values)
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
