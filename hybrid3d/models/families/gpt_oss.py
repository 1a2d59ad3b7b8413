"""Describes gpt-oss models: attention sinks, a window in every other layer, clamped experts."""

from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.mlp import ClampedMoEConfig
from hybrid3d.models.rope import RopeSupport
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family(
    "GptOssForCausalLM",
    vllm_names={".self_attn.": ".attn.", ".embed_tokens.": ".embedding."},
    repeats_kv_heads=False,
    stacked_experts="transposed",
)
DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
}
# vLLM has these built in.
SUPPORTED = common.SUPPORTED | {
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a gpt-oss config.json describes."""
    config = config.with_defaults(DEFAULTS)
    types = common.every_nth_full(config, 2, common.SLIDING)
    config.refuse_other_values(SUPPORTED | {"layer_types": types})
    options = dict.fromkeys(["qkv_bias", "output_bias", "sinks"], True)
    attention = common.read_attention(config, RopeSupport(types=("yarn",)), **options)
    rope = dict(attention.rope.settings)
    if rope.pop("attn_factor") != 1:
        raise config.error("attn_factor is not supported")
    by_type = {common.FULL: attention, common.SLIDING: common.with_window(config, attention)}
    sizes = "num_local_experts", "num_experts_per_tok", "intermediate_size"
    experts, top_k, width = map(config.size, sizes)
    moe = ClampedMoEConfig(experts, top_k, width, norm_topk_prob=True)
    mixers = common.read_mixers(config, by_type, types)
    layers = common.pre_norm_layers(common.read_norm(config), mixers, moe)
    spelt_out = config.without("rope_scaling").with_values(rope_parameters=rope)  # for vLLM
    return common.model_spec(FAMILY, spelt_out, layers)
