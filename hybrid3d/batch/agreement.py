"""Checking that vLLM and the trainer compute the same model."""

from torch import Tensor

from hybrid3d.batch.generated import GeneratedBatch
from hybrid3d.config.schema import Model, Rollout
from hybrid3d.errors import Disagreement

TOLERANCES = {"float32": 0.01, "bfloat16": 0.25, "fp8": 1.0}
LEAST_TOKENS = 16  # so that one outlier among a few comparable tokens does not end a run


def check_log_probs(
    batch: GeneratedBatch, log_probs: Tensor, version: int, model: Model, rollout: Rollout
) -> None:
    """Raise if the trainer's log-probs are too far from vLLM's on average. A collective."""
    gaps = batch.log_prob_gaps(log_probs, version, LEAST_TOKENS)
    gap = gaps.mean if gaps else 0.0
    uses_fp8 = model.fp8 or rollout.fp8_cache
    precision = "fp8" if uses_fp8 else str(model.dtype)
    tolerance = rollout.logprob_tolerance or TOLERANCES[precision]
    if not gap <= tolerance:
        raise Disagreement(
            f"vLLM's and the trainer's log-probs differ by {gap:.3g} on average, more than "
            f"actor_rollout_ref.rollout.logprob_tolerance={tolerance}: they are not running "
            "the same model"
        )
