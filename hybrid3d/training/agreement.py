"""Checking that vLLM and the trainer compute the same model."""

from torch import Tensor

from hybrid3d.batch.batch import Batch
from hybrid3d.config import Config
from hybrid3d.errors import Disagreement

TOLERANCES = {"float32": 0.01, "bfloat16": 0.25, "fp8": 1.0}


def check_log_probs(batch: Batch, log_probs: Tensor, config: Config) -> None:
    """Raise if the trainer's log-probs are far from those that were sampled with. A collective."""
    gaps = {"gap": (log_probs - batch.tokens.rollout_log_probs).abs()}
    gap = batch.summarize(gaps)["gap"].mean
    precision = "fp8" if config.model.fp8 else str(config.model.dtype)
    tolerance = config.rollout.logprob_tolerance or TOLERANCES[precision]
    if not gap <= tolerance:
        raise Disagreement(
            f"vLLM's and the trainer's log-probs differ by {gap:.3g} on average, more than "
            f"actor_rollout_ref.rollout.logprob_tolerance={tolerance}: they are not running "
            "the same model"
        )
