"""Refuses a precision that the GPUs cannot compute in."""

from hybrid3d.config import Config
from hybrid3d.config.keys import ROLLOUT
from hybrid3d.config.schema import Rollout
from hybrid3d.errors import InputError
from hybrid3d.parallel_state.cluster import Card


def check_training_precision(config: Config, card: Card) -> None:
    """Raise an InputError if any part of a training job asks for FP8 on a card that lacks it."""
    if config.model.fp8:
        _require_fp8("actor_rollout_ref.model.fp8=true", card)
    if config.generates:
        check_generation_precision(config.rollout, card)


def check_generation_precision(rollout: Rollout, card: Card) -> None:
    """Raise an InputError if vLLM is to keep its KV cache in FP8 on a card that lacks it."""
    if rollout.fp8_cache:
        _require_fp8(f"{ROLLOUT}.kv_cache_dtype=fp8", card)
    dtype = str(rollout.engine_kwargs.vllm.get("kv_cache_dtype"))
    if dtype.startswith("fp8"):
        _require_fp8(f"{ROLLOUT}.engine_kwargs.vllm.kv_cache_dtype={dtype}", card)


def _require_fp8(setting: str, card: Card) -> None:
    if card.lacks_fp8:
        raise InputError(
            f"{setting} needs a GPU with FP8, which is one of compute capability 8.9 or later, "
            f"and {card.name} has none: leave the key out"
        )
