"""Reads the parts of config.json that most model families spell in the same way."""

from collections.abc import Iterable
from typing import Any

from hybrid3d.models.attention import AttentionConfig
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.layer import MLP, LayerSpec, Mixer, NormConfig
from hybrid3d.models.mlp import DenseMLPConfig, MoEConfig
from hybrid3d.models.rope import max_positions
from hybrid3d.models.spec import Family, ModelSpec

# Settings that change a model's maths, each with the only value that these layers compute.
SUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "dual_chunk_attention_config": None,
    "partial_rotary_factor": 1.0,
    "rotary_pct": 1.0,  # this and the next are vLLM's other names for partial_rotary_factor
    "rotary_emb_fraction": 1.0,
    "is_causal": True,
    "per_layer_config": {},
}


def read_attention(
    config: HFConfig, qkv_bias: bool = False, qk_norm: bool = False
) -> AttentionConfig:
    """Read the head counts and the head size of grouped-query attention from a model's config."""
    heads = config.size("num_attention_heads")
    head_dim = config.size("head_dim", config.size("hidden_size") // heads)
    kv_heads = config.size("num_key_value_heads", heads)
    return AttentionConfig(heads, kv_heads, head_dim, qkv_bias, qk_norm)


def read_dense_mlp(config: HFConfig) -> DenseMLPConfig:
    """Read the intermediate size of a dense MLP from a model's config."""
    return DenseMLPConfig(config.size("intermediate_size"))


def read_moe(config: HFConfig, num_experts: int) -> MoEConfig:
    """Read the settings of a mixture of experts that has a softmax router and no shared expert."""
    return MoEConfig(
        num_experts,
        top_k=config.size("num_experts_per_tok"),
        intermediate_size=config.size("moe_intermediate_size"),
        norm_topk_prob=bool(config.get("norm_topk_prob")),
    )


def pre_norm_layers(config: HFConfig, mixer: Mixer, mlp: MLP) -> list[LayerSpec]:
    """Return `num_hidden_layers` equal layers, with an RMSNorm before the mixer and the MLP."""
    norm = _read_norm(config)
    return [LayerSpec(norm, mixer, norm, mlp)] * config.size("num_hidden_layers")


def model_spec(
    family: Family, config: HFConfig, layers: Iterable[LayerSpec], rope: dict[str, Any]
) -> ModelSpec:
    """Build a language model's spec from its layers and the model-wide settings of its config."""
    positions = max_positions(config, rope)
    _refuse_sliding_window(config, positions)
    return ModelSpec(
        family=family,
        layers=tuple(layers),
        final_norm=_read_norm(config),
        hidden_size=config.size("hidden_size"),
        vocab_size=config.size("vocab_size"),
        tied=bool(config.get("tie_word_embeddings")),
        max_positions=positions,
        rope=tuple(sorted(rope.items())),
        fp8_block=_read_fp8_block(config),
        prediction_layers=config.get("num_nextn_predict_layers") or 0,
    )


def _read_norm(config: HFConfig) -> NormConfig:
    return NormConfig(config.get("rms_norm_eps", 1e-6))


def _refuse_sliding_window(config: HFConfig, positions: int) -> None:
    """Refuse a sliding attention window, which vLLM would apply and the trainer would not."""
    for layer_type in config.get("layer_types") or []:
        if layer_type != "full_attention":
            raise config.error(f"layer_types with {layer_type!r} is not supported")
    window = config.get("sliding_window")
    if window and not (isinstance(window, int) and window >= positions):
        raise config.error(
            f"sliding_window={window!r} is not supported; remove it, or lower "
            "max_position_embeddings to it"
        )


def _read_fp8_block(config: HFConfig) -> tuple[int, int] | None:
    match settings := config.get("quantization_config"):
        case None:
            return None
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]}:
            return rows, columns
    raise config.error(f"quantization_config={settings!r} is not supported; block FP8 is")
