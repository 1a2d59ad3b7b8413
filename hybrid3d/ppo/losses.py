"""Losses per token, and the weights that turn them into a mini-batch's loss. All pure."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid3d.batch.ragged import Ragged
from hybrid3d.config.schema import Actor, RolloutCorrection


class PolicyInputs(NamedTuple):
    """The trained tokens of some whole responses."""

    log_probs: Tensor  # the only one with a gradient
    old_log_probs: Tensor
    advantages: Tensor
    responses: Ragged


# A loss per token, and further values per token whose means are logged under `actor/`.
Terms = tuple[Tensor, dict[str, Tensor]]
PolicyLoss = Callable[[PolicyInputs, Actor], Terms]


def _ratio(x: PolicyInputs) -> Tensor:
    return (x.log_probs - x.old_log_probs).clamp(-20, 20).exp()


def _clip(ratio: Tensor, config: Actor) -> Tensor:
    return ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)


def _pessimistic(ratio: Tensor, advantages: Tensor, config: Actor) -> Terms:
    plain, clipped = -advantages * ratio, -advantages * _clip(ratio, config)
    return torch.maximum(plain, clipped), {"pg_clipfrac": clipped > plain}


def vanilla(x: PolicyInputs, config: Actor) -> Terms:
    loss, logged = _pessimistic(_ratio(x), x.advantages, config)
    bound = -x.advantages * config.clip_ratio_c
    bounded = (x.advantages < 0) & (loss > bound)
    return torch.where(bounded, bound, loss), logged | {"pg_clipfrac_lower": bounded}


def gspo(x: PolicyInputs, config: Actor) -> Terms:
    """The response's mean log-ratio as the value, and each token's own gradient."""
    mean = x.responses.spread(x.responses.mean(x.log_probs.detach() - x.old_log_probs))
    ratio = (x.log_probs - x.log_probs.detach() + mean).clamp(max=10).exp()
    return _pessimistic(ratio, x.advantages, config)


def cispo(x: PolicyInputs, config: Actor) -> Terms:
    ratio = _ratio(x).detach()
    clipped = _clip(ratio, config)
    return -clipped * x.advantages * x.log_probs, {"pg_clipfrac": clipped != ratio}


POLICY_LOSSES: dict[str, PolicyLoss] = {loss.__name__: loss for loss in (vanilla, gspo, cispo)}
FIXED_AGGREGATION = {"gspo": "seq-mean-token-mean"}  # for the policy term only


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Terms:
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(plain, clipped) / 2, {"vf_clipfrac": clipped > plain}


def aggregation_weights(mode: str, responses: Ragged, scale: float) -> Tensor:
    """w per token of a whole mini-batch, whose loss is Σ w·u however it is then cut up."""
    count, tokens = len(responses.lengths), len(responses.run)
    divisors: dict[str, Tensor | float] = {
        "token-mean": tokens,
        "seq-mean-token-sum": count,
        "seq-mean-token-mean": count * responses.spread(responses.lengths),
        "seq-mean-token-sum-norm": count * scale,
    }
    return torch.ones(tokens) / divisors[mode]


def importance_weights(
    old_log_probs: Tensor, rollout_log_probs: Tensor, responses: Ragged, config: RolloutCorrection
) -> Tensor:
    """Per token, before truncation: the trainer's probability over vLLM's."""
    gap = old_log_probs - rollout_log_probs
    if config.rollout_is == "sequence":
        gap = responses.spread(responses.sum(gap))
    return gap.clamp(-20, 20).exp()
