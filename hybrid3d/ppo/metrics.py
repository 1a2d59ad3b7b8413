"""Computes a step's metrics about its responses, under the names that verl logs them by."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from statistics import fmean

from hybrid3d import GeneratedBatch, Summary, Trajectory
from hybrid3d.config.schema import Data, RolloutCorrection
from hybrid3d.ppo.correction import importance_ratios

Metrics = dict[str, float]


def _range(name: str, values: Summary | Sequence[float]) -> Metrics:
    if not isinstance(values, Summary):
        values = Summary(math.fsum(values), fmean(values), min(values), max(values))
    return {f"{name}/{key}": float(getattr(values, key)) for key in ("mean", "max", "min")}


def _variance(mean: float, mean_square: float, count: int) -> float:
    return max(0.0, mean_square - mean**2) * count / (count - 1)


def response_metrics(trajectories: list[Trajectory], kept: int, data: Data) -> Metrics:
    """Return length and reward metrics of a step's responses, `kept` of which are trained on."""
    metrics = Metrics()
    for name, lengths, limit in (
        ("prompt_length", [len(t.prompt.ids) for t in trajectories], data.max_prompt_length),
        ("response_length", [t.response_length for t in trajectories], data.max_response_length),
    ):
        metrics |= _range(name, lengths)
        metrics[f"{name}/clip_ratio"] = lengths.count(limit) / len(lengths)
    details = defaultdict(list)
    for reward in (each.reward for each in trajectories):
        for key, value in reward.components.items():
            details[key].append(value)
    metrics |= {f"reward/{k}/mean": fmean(v) for k, v in details.items() if k != "reward"}
    if equal := _equal_groups(trajectories):
        metrics["reward/zero_variance_groups"] = fmean(equal)
    metrics |= _source_metrics(trajectories)
    return metrics | {
        "response/aborted_ratio": fmean(each.length == 0 for each in trajectories),
        "response/truncated_ratio": fmean(each.finish_reason == "length" for each in trajectories),
        "reward/timeouts": sum(each.reward.timed_out for each in trajectories),
        "reward/errors": sum(bool(each.reward.error) for each in trajectories),
        "reward/left_out": len(trajectories) - kept,
        "training/rollout_probs_diff_valid": float(kept > 0),
    }


def _equal_groups(trajectories: Sequence[Trajectory]) -> list[bool]:
    """Tell for each group with several scores whether they are all equal."""
    runs = groupby(trajectories, lambda each: each.group)
    groups = ([each.score for each in members if each.trainable] for _, members in runs)
    return [min(scores) == max(scores) for scores in groups if len(scores) > 1]


def _source_metrics(trajectories: Sequence[Trajectory]) -> Metrics:
    """Return the prompts, reward, length and share of equal groups of each data source."""
    by_source = defaultdict(list)
    for each in trajectories:
        by_source[each.prompt.data_source].append(each)
    metrics = Metrics()
    for source, members in by_source.items():
        series: dict[str, Sequence[float]] = {
            "reward/mean": [each.score for each in members if each.trainable],
            "response_length/mean": [each.response_length for each in members],
            "zero_variance_groups": _equal_groups(members),
        }
        metrics[f"source/{source}/prompts"] = len({each.group for each in members})
        for name, values in series.items():
            if values:
                metrics[f"source/{source}/{name}"] = fmean(values)
    return metrics


def reward_metrics(batch: GeneratedBatch) -> Metrics:
    """Return statistics of the batch's scores, advantages, returns and values. A collective."""
    tokens = batch.tokens
    columns = {"advantages": tokens.advantages, "returns": tokens.returns}
    has_values = hasattr(tokens, "values")
    if has_values:
        columns["values"] = tokens.values
    metrics = _range("critic/score", batch.scores.tolist())
    metrics |= _range("critic/rewards", batch.sum_per_response(tokens.rewards).tolist())
    for name, summary in batch.summarize(columns).items():
        metrics |= _range(f"critic/{name}", summary)
    if has_values and batch.lengths.sum() > 1:
        metrics["critic/vf_explained_var"] = _explained_variance(batch)
    return metrics


def _explained_variance(batch: GeneratedBatch) -> float:
    """Return the share of the returns' variance that the values explain. A collective."""
    returns = batch.tokens.returns.double()
    error = (batch.tokens.returns - batch.tokens.values).double()
    columns = {"returns": returns, "returns²": returns**2, "error": error, "error²": error**2}
    found = batch.summarize(columns)
    count = int(batch.lengths.sum())
    unexplained = _variance(found["error"].mean, found["error²"].mean, count)
    whole = _variance(found["returns"].mean, found["returns²"].mean, count)
    return 1 - unexplained / (whole + 1e-5)


def staleness_metrics(trajectories: list[Trajectory], version: int) -> Metrics:
    """Return metrics of how many steps old the weights that sampled the responses are.

    `version` is the number of steps that have finished by now.
    """
    values = {
        "spans": [each.last_version - each.version + 1 for each in trajectories],
        "staleness": [version - each.last_version for each in trajectories],
        "staleness_worst": [version - each.version for each in trajectories],
    }
    metrics = Metrics()
    for name, each in values.items():
        metrics |= _range(f"training/off_policy/trajectory_{name}", each)
    return metrics


def agreement_metrics(
    batch: GeneratedBatch, version: int, correction: RolloutCorrection
) -> Metrics:
    """Return metrics of how far vLLM's log-probs are from the trainer's. A collective.

    Every response in `batch` must have both.
    """
    old = batch.tokens.old_log_probs
    rollout = batch.tokens.rollout_log_probs
    gap = old - rollout
    p = old.exp().double()
    q = rollout.exp().double()
    columns = {"gap": gap, "k3": gap.expm1() - gap, "chi2": (2 * gap).expm1()}
    columns |= {"p": p, "q": q, "p²": p**2, "q²": q**2, "d": (p - q).abs(), "d²": (p - q) ** 2}
    if correction.rollout_is:
        columns["is"] = importance_ratios(gap, batch.responses, correction)
    found = batch.summarize(columns)
    count = int(batch.lengths.sum())
    mean = {name: summary.mean for name, summary in found.items()}
    metrics = {
        "training/rollout_probs_diff_max": found["d"].max,
        "training/rollout_probs_diff_mean": mean["d"],
        "rollout_corr/kl": -mean["gap"],
        "rollout_corr/k3_kl": mean["k3"],
        "rollout_corr/chi2_token": mean["chi2"],
    }
    if gaps := batch.log_prob_gaps(old, version):
        metrics |= {"rollout/logprob_diff_max": gaps.max, "rollout/logprob_diff_mean": gaps.mean}
    if count > 1:
        of_p, of_q, of_d = (_variance(mean[x], mean[f"{x}²"], count) for x in "pqd")
        covariance = (of_p + of_q - _variance(mean["p"] - mean["q"], mean["d²"], count)) / 2
        pearson = covariance / math.sqrt(of_p * of_q) if of_p * of_q else math.nan
        metrics["training/rollout_probs_diff_std"] = math.sqrt(of_d)
        metrics["training/rollout_actor_probs_pearson_corr"] = pearson
    if correction.rollout_is:
        for key in "mean", "max", "min":
            metrics[f"rollout_corr/rollout_is_{key}"] = getattr(found["is"], key)
    return metrics
