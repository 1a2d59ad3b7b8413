"""A step's figures about its samples, under verl's names."""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby
from statistics import fmean

import torch
from torch import Tensor

from hybrid3d.batch.batch import Batch, Sample, known
from hybrid3d.config import Config
from hybrid3d.ppo.losses import importance_weights
from hybrid3d.ppo.validation import numbers
from hybrid3d.training.learner import Metrics


def _spread(name: str, values: Tensor) -> Metrics:
    figures = {"mean": values.double().mean(), "max": values.max(), "min": values.min()}
    return {f"{name}/{key}": float(value) for key, value in figures.items()}


def sample_metrics(samples: list[Sample], kept: int, config: Config) -> Metrics:
    """Of all that were generated; `kept` of them are trained on."""
    metrics: Metrics = {}
    for name, lengths, limit in (
        ("prompt_length", [len(s.prompt.ids) for s in samples], config.data.max_prompt_length),
        ("response_length", [len(s.ids) for s in samples], config.data.max_response_length),
    ):
        metrics |= _spread(name, torch.tensor(lengths))
        metrics[f"{name}/clip_ratio"] = lengths.count(limit) / len(lengths)
    details = defaultdict(list)
    for sample in samples:
        for key, value in numbers(
            replace(sample, reward=sample.reward._replace(timed_out=False))
        ).items():
            details[key].append(value)
    metrics |= {f"reward/{k}/mean": fmean(v) for k, v in details.items() if k != "reward"}
    groups = ([s.score for s in g if s.trainable] for _, g in groupby(samples, lambda s: s.group))
    if compared := [min(scores) == max(scores) for scores in groups if len(scores) > 1]:
        metrics["reward/zero_variance_groups"] = fmean(compared)
    return metrics | {
        "response/aborted_ratio": fmean(len(sample.ids) == 0 for sample in samples),
        "reward/timeouts": sum(sample.reward.timed_out for sample in samples),
        "response/truncated_ratio": fmean(sample.truncated for sample in samples),
        "reward/left_out": len(samples) - kept,
    }


def reward_metrics(batch: Batch) -> Metrics:
    tokens, returns = batch.tokens, known(batch.tokens.returns)
    scores = torch.tensor([sample.score for sample in batch.samples], dtype=torch.float64)
    metrics = (
        _spread("critic/score", scores)
        | _spread("critic/rewards", batch.responses.sum(known(tokens.rewards)))
        | _spread("critic/advantages", known(tokens.advantages))
        | _spread("critic/returns", returns)
    )
    if tokens.values is not None:
        metrics |= _spread("critic/values", tokens.values)
        if len(returns) > 1:
            unexplained = (returns - tokens.values).var() / (returns.var() + 1e-5)
            metrics["critic/vf_explained_var"] = 1 - unexplained.item()
    return metrics


def agreement_metrics(measured: Batch, config: Config) -> Metrics:
    """vLLM against the trainer, on the responses that went through both."""
    old, rollout = known(measured.tokens.old_log_probs), measured.tokens.rollout_log_probs
    gap, probabilities = old - rollout, torch.stack([old.exp(), rollout.exp()])
    difference = probabilities.diff(dim=0).abs()
    figures = {
        "rollout/logprob_diff_max": gap.abs().max(),
        "rollout/logprob_diff_mean": gap.abs().mean(),
        "training/rollout_probs_diff_max": difference.max(),
        "training/rollout_probs_diff_mean": difference.mean(),
        "rollout_corr/kl": -gap.mean(),
        "rollout_corr/k3_kl": (gap.expm1() - gap).mean(),
        "rollout_corr/chi2_token": (2 * gap).expm1().mean(),
    }
    if len(gap) > 1:
        figures["training/rollout_probs_diff_std"] = difference.std()
        figures["training/rollout_actor_probs_pearson_corr"] = probabilities.double().corrcoef()[
            0, 1
        ]
    if (correction := config.algorithm.rollout_correction).rollout_is:
        weights = importance_weights(old, rollout, measured.responses, correction)
        for name, value in ("mean", weights.mean()), ("max", weights.max()), ("min", weights.min()):
            figures[f"rollout_corr/rollout_is_{name}"] = value
    return {name: value.item() for name, value in figures.items()}
