"""Checking that vLLM and the trainer compute the same model."""

import numpy as np
import torch
from torch import Tensor

from hybrid3d.batch.batch import Summary
from hybrid3d.batch.generated import GeneratedBatch
from hybrid3d.batch.turn import NO_TOKENS
from hybrid3d.config import Config
from hybrid3d.errors import Disagreement

TOLERANCES = {"float32": 0.01, "bfloat16": 0.25, "fp8": 1.0}
LEAST_TOKENS = 16  # so that one outlier among a few comparable tokens does not end a run


def log_prob_gaps(
    batch: GeneratedBatch, log_probs: Tensor, version: int, least_count: int = 1
) -> Summary | None:
    """Return statistics of the absolute difference between the trainer's and vLLM's log-probs.

    Only tokens that the weights of step `version` sampled count, and the result is None if there
    are none. A response that replays the expert routing of older weights is left out. If the batch
    also has older tokens, the mean divides by at least `least_count`. A collective.
    """
    gaps = (log_probs - batch.tokens.rollout_log_probs).abs()
    if all(each.version == version for each in batch.trajectories):
        return batch.summarize({"gap": gaps})["gap"]
    flags = [NO_TOKENS.mask]
    for each in (batch.trajectories[index] for index in batch.own):
        comparable = each.routing is None or each.version == version
        flags.append((each.tokens.versions[each.tokens.mask] == version) & comparable)
    current = torch.from_numpy(np.concatenate(flags))
    found = batch.summarize({"gap": gaps.where(current, 0), "count": current})
    count = found["count"].sum
    if not count:
        return None
    return found["gap"]._replace(mean=found["gap"].sum / max(count, least_count))


def check_log_probs(batch: GeneratedBatch, log_probs: Tensor, version: int, config: Config) -> None:
    """Raise if the trainer's log-probs are too far from vLLM's on average. A collective."""
    gaps = log_prob_gaps(batch, log_probs, version, LEAST_TOKENS)
    gap = gaps.mean if gaps else 0.0
    uses_fp8 = config.model.fp8 or config.rollout.fp8_cache
    precision = "fp8" if uses_fp8 else str(config.model.dtype)
    tolerance = config.rollout.logprob_tolerance or TOLERANCES[precision]
    if not gap <= tolerance:
        raise Disagreement(
            f"vLLM's and the trainer's log-probs differ by {gap:.3g} on average, more than "
            f"actor_rollout_ref.rollout.logprob_tolerance={tolerance}: they are not running "
            "the same model"
        )
