"""Policy and value losses, as pure functions that give one term per token."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid3d import Ragged
from hybrid3d.config.schema import Actor


class PolicyInputs(NamedTuple):
    """A policy loss's input: flat per-token tensors, in which no response is cut in two."""

    log_probs: Tensor  # This and the entropy have a gradient.
    old_log_probs: Tensor
    advantages: Tensor
    responses: Ragged
    entropy: Tensor | None = None
    rollout_log_probs: Tensor | None = None
    ref_log_probs: Tensor | None = None
    components: Mapping[str, Tensor] = {}  # of the reward, repeated for each token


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


def sapo(x: PolicyInputs, config: Actor) -> LossTerms:
    """Pass the ratio through a sigmoid gate in place of a clip (arXiv:2511.20347)."""
    tau = torch.where(x.advantages > 0, config.tau_pos, config.tau_neg)
    return -x.advantages * 4 / tau * (tau * (_ratio(x) - 1)).sigmoid(), {}


def geo_mean(x: PolicyInputs, config: Actor) -> LossTerms:
    """Take the geometric mean of a response's clipped ratios (GMPO, arXiv:2507.20673)."""
    change, rising = x.log_probs - x.old_log_probs, x.advantages > 0
    kept = torch.where(
        rising, change.clamp(max=config.clip_ratio_high), change.clamp(min=-config.clip_ratio_low)
    )
    loss = -x.responses.mean(x.advantages) * x.responses.mean(kept).exp()
    clipped = {"pg_clipfrac": rising, "pg_clipfrac_lower": x.advantages < 0}
    return x.responses.spread(loss), {k: side & (kept != change) for k, side in clipped.items()}


def gpg(x: PolicyInputs, config: Actor) -> LossTerms:
    """Return the plain policy gradient's loss, with no ratio (arXiv:2504.02546)."""
    return -x.advantages * x.log_probs, {}


def _dppo(x: PolicyInputs, config: Actor, divergence: Tensor) -> LossTerms:
    """Stop the tokens that have moved too far as their advantage asks (arXiv:2602.04879)."""
    ratio, rising = _ratio(x).detach(), x.advantages > 0
    stopped = torch.where(
        rising,
        (ratio > 1) & (divergence > config.clip_ratio_high),
        (ratio < 1) & (divergence > config.clip_ratio_low),
    )
    weights = ratio.clamp(max=config.clip_ratio_c) * ~stopped
    logged = {"pg_clipfrac": stopped, "pg_clipfrac_lower": (ratio > config.clip_ratio_c) & ~stopped}
    return -weights * x.advantages * x.log_probs, logged


def dppo_tv(x: PolicyInputs, config: Actor) -> LossTerms:
    return _dppo(x, config, (x.log_probs.exp() - x.old_log_probs.exp()).abs())


def dppo_kl(x: PolicyInputs, config: Actor) -> LossTerms:
    """Bound the KL between the two policies' choices of the sampled token or of any other."""
    old_rest, new_rest = (1e-8 - each.expm1() for each in (x.old_log_probs, x.log_probs))
    of_token = x.old_log_probs.exp() * (x.old_log_probs - x.log_probs)
    return _dppo(x, config, of_token + old_rest * (old_rest / new_rest).log())


POLICY_LOSSES: dict[str, PolicyLoss] = {
    loss.__name__: loss for loss in (vanilla, gspo, cispo, sapo, geo_mean, gpg, dppo_tv, dppo_kl)
}
POLICY_LOSSES["bypass_mode"] = vanilla


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> LossTerms:
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(plain, clipped) / 2, {"vf_clipfrac": clipped > plain}
