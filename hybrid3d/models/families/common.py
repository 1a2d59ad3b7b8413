"""Reads the parts of config.json that most model families spell in the same way."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hybrid3d.models.attention import AttentionConfig
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.layer import MLP, LayerSpec, Mixer, NormConfig
from hybrid3d.models.mlp import DenseMLPConfig, GroupedRouting, MoEConfig
from hybrid3d.models.rope import USUAL_SUPPORT, RopeSupport, max_positions, read_rope
from hybrid3d.models.spec import Family, ModelSpec

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# Settings that change a model's maths, each with the only value that most families may have.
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
# For families with partial RoPE, in which those two names would overrule it in vLLM.
PARTIAL_ROPE = dict.fromkeys(["rotary_pct", "rotary_emb_fraction"])


def supported_besides(*own: str) -> dict[str, Any]:
    """Return `SUPPORTED` without the settings that a family reads itself."""
    return {name: value for name, value in SUPPORTED.items() if name not in own}


def read_attention(
    config: HFConfig, rope: RopeSupport = USUAL_SUPPORT, **options: Any
) -> AttentionConfig:
    """Read the heads and the RoPE of grouped-query attention. `options` are its other fields."""
    heads = config.size("num_attention_heads")
    head_dim = config.size("head_dim", config.size("hidden_size") // heads)
    kv_heads = config.size("num_key_value_heads", heads)
    options.setdefault("softmax_scale", head_dim**-0.5)
    return AttentionConfig(heads, kv_heads, head_dim, read_rope(config, head_dim, rope), **options)


def with_window(config: HFConfig, attention: AttentionConfig) -> AttentionConfig:
    """Give attention the config's `sliding_window`, unless no sequence can be longer than that."""
    window = config.get("sliding_window") and config.size("sliding_window")
    reached = window and window < max_positions(config, attention.rope)
    return replace(attention, sliding_window=window if reached else None)


def refuse_head_dim_of_its_own(config: HFConfig, attention: AttentionConfig) -> None:
    """Refuse a head size other than hidden size / heads, for a family in which vLLM assumes it."""
    if attention.head_dim != config.size("hidden_size") // attention.num_attention_heads:
        raise config.error(f"vLLM cannot run this family with head_dim={attention.head_dim}")


def every_nth_full(config: HFConfig, n: int, others: str) -> list[str]:
    """Return layer types in which every nth is full attention, and the rest are `others`."""
    return [others if (i + 1) % n else FULL for i in range(config.size("num_hidden_layers"))]


def read_mixers(
    config: HFConfig, by_type: Mapping[str, Mixer], default: Sequence[str] = ()
) -> list[Mixer]:
    """Return each layer's mixer by `layer_types`, by `default`, or as the first of `by_type`."""
    count = config.size("num_hidden_layers")
    types = config.get("layer_types") or default or [next(iter(by_type))] * count
    if not isinstance(types, list) or len(types) != count:
        raise config.error(f"layer_types must list a type for each of the {count} layers")
    for each in types:
        if not (isinstance(each, str) and each in by_type):
            raise config.error(f"layer_types with {each!r:.200} is not supported for this model")
    return [by_type[each] for each in types]


def without_windows(config: HFConfig, mixer: Mixer) -> list[Mixer]:
    """Return one mixer for every layer, and refuse a window, which only vLLM would apply."""
    assert mixer.rope
    window = config.get("sliding_window")
    if window and not (isinstance(window, int) and window >= max_positions(config, mixer.rope)):
        raise config.error(
            f"sliding_window={window!r} is not supported; remove it, or lower "
            "max_position_embeddings to it"
        )
    return read_mixers(config, {FULL: mixer})


def read_dense_mlp(config: HFConfig, **options: Any) -> DenseMLPConfig:
    """Read the intermediate size of a dense MLP. `options` are its other fields."""
    return DenseMLPConfig(config.size("intermediate_size"), **options)


def read_moe(config: HFConfig, num_experts: int) -> MoEConfig:
    """Read the settings of a mixture of experts that has a softmax router and no shared expert."""
    return MoEConfig(
        num_experts,
        top_k=config.size("num_experts_per_tok"),
        intermediate_size=config.size("moe_intermediate_size"),
        norm_topk_prob=bool(config.get("norm_topk_prob")),
    )


def dense_then_experts(config: HFConfig) -> list[MLP]:
    """Return each layer's MLP as in DeepSeek-V3: dense at first, then with sigmoid routing."""
    count, num_dense = config.size("num_hidden_layers"), config.get("first_k_dense_replace") or 0
    if num_dense >= count:
        return [read_dense_mlp(config)] * count
    moe = read_moe(config, config.size("n_routed_experts"))
    groups = config.size("n_group"), config.size("topk_group")
    moe = replace(
        moe,
        shared_intermediate_size=config.size("n_shared_experts") * moe.intermediate_size,
        grouped_routing=GroupedRouting(*groups, config.get("routed_scaling_factor")),
    )
    dense = DenseMLPConfig(config.size("intermediate_size", moe.intermediate_size))
    return [dense if index < num_dense else moe for index in range(count)]


def read_norm(config: HFConfig, zero_centered: bool = False) -> NormConfig:
    return NormConfig(config.get("rms_norm_eps", 1e-6), zero_centered)


def pre_norm_layers(
    norm: NormConfig, mixers: Sequence[Mixer], mlps: MLP | Sequence[MLP]
) -> list[LayerSpec]:
    """Return a layer for each mixer, with a norm before it and before the MLP."""
    mlps = [mlps] * len(mixers) if isinstance(mlps, MLP) else mlps
    return [LayerSpec(norm, mixer, norm, mlp) for mixer, mlp in zip(mixers, mlps, strict=True)]


def model_spec(family: Family, config: HFConfig, layers: Iterable[LayerSpec]) -> ModelSpec:
    """Build a language model's spec from its layers and the model-wide settings of its config."""
    layers = tuple(layers)
    norm, ropes = layers[0].input_norm or layers[0].post_norm, {x.mixer.rope for x in layers}
    if not (norm and any(ropes)):
        raise config.error("layer_types must have an attention layer")
    return ModelSpec(
        family=family,
        layers=layers,
        final_norm=norm,
        hidden_size=config.size("hidden_size"),
        vocab_size=config.size("vocab_size"),
        tied=bool(config.get("tie_word_embeddings")),
        max_positions=min(max_positions(config, rope) for rope in ropes if rope),
        fp8_block=_read_fp8_block(config),
        prediction_layers=config.get("num_nextn_predict_layers") or 0,
        text_config=config.values,
    )


def _read_fp8_block(config: HFConfig) -> tuple[int, int] | None:
    match settings := config.get("quantization_config"):
        case None | {"quant_method": "mxfp4"}:  # Its tensors say all that is needed to read them.
            return None
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]}:
            return rows, columns
    raise config.error(
        f"quantization_config={settings!r} is not supported; block FP8 and MXFP4 are"
    )


def text_config(config: HFConfig, model_type: str) -> HFConfig:
    """Return the text model's part of a multimodal config, with the settings that span both."""
    if not isinstance(text := config.get("text_config"), dict):
        raise config.error("text_config must be an object")
    shared = config.values.keys() & {"tie_word_embeddings", "quantization_config"}
    values = text | {name: config.get(name) for name in shared} | {"model_type": model_type}
    return HFConfig(values, f"{config.source}: text_config")
