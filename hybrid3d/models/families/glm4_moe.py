"""Describes GLM-4.5 models, which have partial RoPE and DeepSeek-V3's experts."""

from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.rope import RopeSupport
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family("Glm4MoeForCausalLM")
DEFAULTS = {
    **dict.fromkeys(["n_shared_experts", "n_group", "topk_group", "first_k_dense_replace"], 1),
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
}
SUPPORTED = common.supported_besides("attention_bias", "partial_rotary_factor")


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a GLM-4.5 config.json describes."""
    config = config.with_defaults(DEFAULTS)
    config.refuse_other_values(SUPPORTED | common.PARTIAL_ROPE)
    attention = common.read_attention(
        config,
        RopeSupport(types=("default", "yarn"), partial=True),
        qkv_bias=bool(config.get("attention_bias")),
        qk_norm="head" if config.get("use_qk_norm") else None,
    )
    mixers, mlps = common.without_windows(config, attention), common.dense_then_experts(config)
    layers = common.pre_norm_layers(common.read_norm(config), mixers, mlps)
    return common.model_spec(FAMILY, config.with_values(head_dim=attention.head_dim), layers)
