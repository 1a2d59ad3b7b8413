"""Decides whether hybrid3d's decode step or vLLM's runs, says why, and sizes its passes."""

import os

from hybrid3d.config.keys import ROLLOUT
from hybrid3d.config.schema import Rollout
from hybrid3d.models.attention import AttentionConfig
from hybrid3d.models.delta_net import GatedDeltaNetConfig
from hybrid3d.models.layer import LayerSpec
from hybrid3d.models.mlp import DenseMLPConfig
from hybrid3d.models.spec import ModelSpec
from hybrid3d.parallel_state.layout import GenerationLayout

GPU_HEAD_SIZES = 64, 128, 256
GPU_STATE_SIZES = 64, 128  # of a recurrent layer's keys and values
DRAFTING_ROWS = 512  # With drafts, a pass may have this many rows even if max_num_seqs is lower.

# These arguments of vLLM's say how it runs a decode step, so giving one keeps vLLM's own step.
DECODE_ARGUMENTS = (
    "attention_backend",
    "attention_config",
    "compilation_config",
    "cudagraph_capture_sizes",
    "decode_context_parallel_size",
    "enforce_eager",
    "kernel_config",
    "kv_cache_dtype",
    "linear_backend",
    "max_cudagraph_capture_size",
    "optimization_level",
    "performance_mode",
    "prefill_context_parallel_size",
)


def pass_widths(speculative_tokens: int) -> list[int]:
    """List the numbers of rows that a request may have in a pass: its last token and its drafts."""
    most = 1 + speculative_tokens
    return [width for width in (1, 2, 4) if width < most] + [most]


def max_pass_rows(max_sequences: int, speculative_tokens: int) -> int:
    """Return the most rows that a pass may have, each of which needs its own logits."""
    return min(max_sequences * (1 + speculative_tokens), max(max_sequences, DRAFTING_ROWS))


def why_config_keeps_vllms_step(config: Rollout) -> str | None:
    """Return the setting with which the user has asked for vLLM's kernels, or None."""
    if not config.fused_decode:
        return "rollout.fused_decode is false"
    if config.enforce_eager:
        return "rollout.enforce_eager is true"
    for name in DECODE_ARGUMENTS:
        if config.engine_kwargs.vllm.get(name) not in (None, False, "auto"):
            return f"rollout.engine_kwargs.vllm.{name} is set"
    if os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0":
        return "VLLM_BATCH_INVARIANT is set"
    return None


def why_model_keeps_vllms_step(model: ModelSpec, dtype: str, on_gpu: bool) -> str | None:
    """Return what our decode step lacks for this model, or None if it computes the model."""
    lacking = next(filter(None, (_lacking(layer, on_gpu) for layer in model.layer_counts)), None)
    if on_gpu and dtype != "bfloat16":
        lacking = dtype
    return lacking and f"hybrid3d's has no kernels for {lacking}"


def why_vllm_decodes(config: Rollout, model: ModelSpec, dtype: str, on_gpu: bool) -> str | None:
    """Return the reason why vLLM's decode step runs, or None if ours does."""
    return why_config_keeps_vllms_step(config) or why_model_keeps_vllms_step(model, dtype, on_gpu)


def asks_for_flashinfer(config: Rollout) -> bool:
    """Tell whether the user has named FlashInfer, in vLLM's arguments or in its variables."""
    in_arguments = "flashinfer" in str(list(config.engine_kwargs.vllm.values())).lower()
    switched_on = (name for name, value in os.environ.items() if value == "1")
    return in_arguments or any("USE_FLASHINFER" in name for name in switched_on)


def why_no_drafts(config: Rollout, model: ModelSpec, layout: GenerationLayout) -> str | None:
    """Return what rules out drafts on any device, or None."""
    if reason := why_vllm_decodes(config, model, "float32", on_gpu=False):
        return f"vLLM's decode step runs, because {reason}"
    if model.recurrent:
        return "a recurrent state cannot take back a wrong draft"
    if layout.dp > 1:
        return "replicas that share experts must have the same number of rows"
    if asks_for_flashinfer(config):
        return "FlashInfer reads the sequences' lengths from the host, where drafts leave bounds"
    return None


def fp8_cache_refusal(why_vllm_decodes: str) -> str:
    return (
        f"{ROLLOUT}.kv_cache_dtype=fp8 needs hybrid3d's decode step, and vLLM's would run, "
        f"because {why_vllm_decodes}"
    )


def _lacking(layer: LayerSpec, on_gpu: bool) -> str | None:
    mixer, mlp = layer.mixer, layer.mlp
    if not isinstance(mixer, AttentionConfig | GatedDeltaNetConfig):
        return "latent attention"
    if not (layer.input_norm and layer.pre_mlp_norm):
        return "blocks without a norm before them"
    if isinstance(mixer, AttentionConfig) and mixer.qk_norm == "whole":
        return "norms over all heads"
    if isinstance(mlp, DenseMLPConfig) and mlp.bias:
        return "biases in the MLP"
    return _lacking_sizes(mixer) if on_gpu else None


def _lacking_sizes(mixer: AttentionConfig | GatedDeltaNetConfig) -> str | None:
    """Name a size that the Triton kernels do not take."""
    if isinstance(mixer, GatedDeltaNetConfig):
        if mixer.key_head_dim in GPU_STATE_SIZES and mixer.value_head_dim in GPU_STATE_SIZES:
            return None
        return f"recurrent states of {mixer.key_head_dim} × {mixer.value_head_dim}"
    if mixer.head_dim not in GPU_HEAD_SIZES:
        return f"heads of {mixer.head_dim}"
    if mixer.head_dim % mixer.rope.rotary_dim:
        return f"RoPE on {mixer.rope.rotary_dim} of a head's {mixer.head_dim} dimensions"
    return None
