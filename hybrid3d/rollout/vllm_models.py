"""Registers model classes with vLLM, including text models that it has only inside others."""

from typing import Any

from vllm.model_executor.models.registry import ModelRegistry

HYBRID_METHODS = [
    "get_mamba_state_dtype_from_config",
    "get_mamba_state_shape_from_config",
    "get_mamba_state_copy_func",
]
# Qwen3.5's configs ask for states in fp32. FlashInfer's prefill would need nvcc.
RECURRENT_ARGUMENTS = {"gdn_prefill_backend": "triton", "mamba_ssm_cache_dtype": "float32"}


def register_model_class(name: str) -> None:
    """Import and register a model class, so that vLLM does not inspect it in a subprocess.

    That subprocess would take as long as importing vLLM.
    """
    own = name.startswith("Qwen3_5")
    found = _qwen3_5_text_model(name) if own else ModelRegistry.models[name].load_model_cls()
    ModelRegistry.register_model(name, found)


def _qwen3_5_text_model(name: str) -> Any:
    """Return a Qwen3.5 text model's class, with what vLLM asks of a model with recurrent layers."""
    from vllm.model_executor.models import qwen3_5

    whole = qwen3_5.Qwen3_5ForConditionalGeneration
    methods = {method: vars(whole)[method] for method in HYBRID_METHODS}
    return type(name, (getattr(qwen3_5, name),), methods | {"is_hybrid": True})
