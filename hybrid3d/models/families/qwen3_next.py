"""Describes Qwen3-Next models: Gated DeltaNet layers between gated attention, with experts."""

from dataclasses import replace

from hybrid3d.models.delta_net import GatedDeltaNetConfig
from hybrid3d.models.families import common, qwen
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.layer import Mixer
from hybrid3d.models.mlp import MoEConfig
from hybrid3d.models.rope import RopeSupport
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family("Qwen3NextForCausalLM", untrained=("mtp.",))
DELTA_NET = {  # in the order of the fields of `GatedDeltaNetConfig`
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
DEFAULTS = DELTA_NET | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "norm_topk_prob": True,
}
SUPPORTED = common.supported_besides("partial_rotary_factor") | {
    **common.PARTIAL_ROPE,
    **dict.fromkeys(["qkv_bias", "layer_scale"], False),
    "attn_output_gate": True,
}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a Qwen3-Next config.json describes."""
    config = config.with_defaults(DEFAULTS)
    mixers, mlps = read_mixers(config, interleaved=True), qwen.read_mlps(config, read_moe(config))
    layers = common.pre_norm_layers(common.read_norm(config, zero_centered=True), mixers, mlps)
    return common.model_spec(FAMILY, config, layers)


def read_mixers(config: HFConfig, interleaved: bool) -> list[Mixer]:
    """Return each layer's Gated DeltaNet or gated attention."""
    config.refuse_other_values(SUPPORTED)
    if config.get("output_gate_type") != "swish":  # which is another name for silu
        config.refuse_other_values({"output_gate_type": "silu"})
    key_heads, value_heads, key_dim, value_dim, kernel = map(config.size, DELTA_NET)
    if value_heads % key_heads:
        raise config.error("linear_num_key_heads must divide linear_num_value_heads")
    linear = GatedDeltaNetConfig(key_heads, value_heads, key_dim, value_dim, kernel, interleaved)
    rope = RopeSupport(types=("default", "yarn"), partial=True)
    attention = common.read_attention(config, rope, qk_norm="head", output_gate=True)
    types = common.every_nth_full(config, config.size("full_attention_interval", 4), common.LINEAR)
    return common.read_mixers(config, {common.FULL: attention, common.LINEAR: linear}, types)


def read_moe(config: HFConfig) -> MoEConfig:
    """Read the settings of the routed experts and of the gated shared expert."""
    shared = config.size("shared_expert_intermediate_size")
    moe = common.read_moe(config, config.size("num_experts"))
    return replace(moe, shared_intermediate_size=shared, shared_gate=True)
