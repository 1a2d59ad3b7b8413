"""Policy and value losses, as pure functions that give one term per token."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid3d.batch.ragged import Ragged
from hybrid3d.config.schema import Actor, RolloutCorrection


class PolicyInputs(NamedTuple):
    """A policy loss's input: flat per-token tensors, in which no response is cut in two."""

    log_probs: Tensor  # the only one with a gradient
    old_log_probs: Tensor
    advantages: Tensor
    responses: Ragged


# A loss per token, and further values per token whose means are logged under `actor/`.
LossTerms = tuple[Tensor, dict[str, Tensor]]
PolicyLoss = Callable[[PolicyInputs, Actor], LossTerms]


def _ratio(x: PolicyInputs) -> Tensor:
    return (x.log_probs - x.old_log_probs).clamp(-20, 20).exp()


def _clip(ratio: Tensor, config: Actor) -> Tensor:
    return ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)


def _pessimistic(ratio: Tensor, advantages: Tensor, config: Actor) -> LossTerms:
    plain, clipped = -advantages * ratio, -advantages * _clip(ratio, config)
    return torch.maximum(plain, clipped), {"pg_clipfrac": clipped > plain}


def vanilla(x: PolicyInputs, config: Actor) -> LossTerms:
    loss, logged = _pessimistic(_ratio(x), x.advantages, config)
    bound = -x.advantages * config.clip_ratio_c
    bounded = (x.advantages < 0) & (loss > bound)
    return torch.where(bounded, bound, loss), logged | {"pg_clipfrac_lower": bounded}


def gspo(x: PolicyInputs, config: Actor) -> LossTerms:
    """Clip each response's mean ratio, while each token keeps its own gradient (GSPO)."""
    mean = x.responses.spread(x.responses.mean(x.log_probs.detach() - x.old_log_probs))
    ratio = (x.log_probs - x.log_probs.detach() + mean).clamp(max=10).exp()
    return _pessimistic(ratio, x.advantages, config)


def cispo(x: PolicyInputs, config: Actor) -> LossTerms:
    ratio = _ratio(x).detach()
    clipped = _clip(ratio, config)
    return -clipped * x.advantages * x.log_probs, {"pg_clipfrac": clipped != ratio}


POLICY_LOSSES: dict[str, PolicyLoss] = {loss.__name__: loss for loss in (vanilla, gspo, cispo)}
FIXED_AGGREGATION = {"gspo": "seq-mean-token-mean"}  # for the policy term only


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> LossTerms:
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(plain, clipped) / 2, {"vf_clipfrac": clipped > plain}


def importance_weights(
    old_log_probs: Tensor, rollout_log_probs: Tensor, responses: Ragged, config: RolloutCorrection
) -> Tensor:
    """Return each token's untruncated importance ratio, trainer probability over vLLM's.

    With `rollout_is=sequence`, every token gets the ratio of its whole response.
    """
    gap = old_log_probs - rollout_log_probs
    if config.rollout_is == "sequence":
        gap = responses.spread(responses.sum(gap))
    return gap.clamp(-20, 20).exp()
