"""Corrects for the gap between the policy that sampled a token and the one that is trained."""

import torch
from torch import Tensor

from hybrid3d import Ragged
from hybrid3d.config.correction import rejection_rules
from hybrid3d.config.schema import RolloutCorrection, read_bounds

LIMIT = 20  # of a log-ratio
DIVERGENCES = {"k1": lambda x: -x, "k2": lambda x: x.square() / 2, "k3": lambda x: x.expm1() - x}


def importance_ratios(gap: Tensor, responses: Ragged, config: RolloutCorrection) -> Tensor:
    """Return each token's untruncated ratio, where `gap` is the trainer's log-prob less vLLM's.

    With `rollout_is=sequence`, every token gets the ratio of its whole response.
    """
    if config.rollout_is == "sequence":
        gap = responses.spread(responses.sum(gap))
    return gap.clamp(-LIMIT, LIMIT).exp()


def importance_weights(gap: Tensor, responses: Ragged, config: RolloutCorrection) -> Tensor:
    """Return the ratios, truncated at the threshold, or else 0 outside a pair of thresholds."""
    ratios = importance_ratios(gap, responses, config)
    low, high = read_bounds(str(config.rollout_is_threshold))
    return ratios * ((low <= ratios) & (ratios <= high)) if low else ratios.clamp(max=high)


def accepted(gap: Tensor, responses: Ragged, config: RolloutCorrection) -> Tensor:
    """Return a mask of the tokens that pass all of the rules of rejection sampling."""
    kept = torch.ones_like(gap, dtype=torch.bool)
    for level, estimator, low, high in rejection_rules(config):
        values = DIVERGENCES[estimator](gap.clamp(-LIMIT, LIMIT))
        if level == "seq_max":  # A response fails if any of its tokens does.
            kept &= responses.spread(responses.sum((values > high).float())) == 0
            continue
        if level != "token":
            values = responses.spread(getattr(responses, level.removeprefix("seq_"))(values))
        kept &= (low <= values) & (values <= high)
    return kept
