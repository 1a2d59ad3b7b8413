"""Describes DeepSeek-V3 and Kimi K2, which have MLA, and experts after a few dense layers."""

from math import log

from hybrid3d.models.attention import MLAConfig
from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.rope import RopeSupport, read_rope
from hybrid3d.models.spec import Family, ModelSpec

ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
FAMILY = Family(
    "DeepseekV3ForCausalLM",
    for_vllm=ROUTING | {"moe_router_dtype": "float32", "model_type": "deepseek_v3"},
)
DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
}
SUPPORTED = (
    common.SUPPORTED
    | ROUTING
    | {"rope_interleave": True, "index_topk": None, "llama_4_scaling": None}
)
ROPE = RopeSupport(types=("default", "yarn"), yarn_mscales=True, yarn_always_truncates=True)


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a DeepSeek-V3 or Kimi K2 config.json describes."""
    config = config.with_defaults(DEFAULTS)
    config.refuse_other_values(SUPPORTED)
    mixers = common.without_windows(config, _read_mla(config))
    mlps = common.dense_then_experts(config)
    layers = common.pre_norm_layers(common.read_norm(config), mixers, mlps)
    return common.model_spec(FAMILY, config, layers)


def _read_mla(config: HFConfig) -> MLAConfig:
    nope_dim, rope_dim = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    rope = read_rope(config, rope_dim, ROPE)
    yarn = dict(rope.settings)
    yarn_mscale = 1 + 0.1 * yarn.get("mscale_all_dim", 0) * log(max(1, yarn.get("factor", 1)))
    return MLAConfig(
        num_attention_heads=config.size("num_attention_heads"),
        q_lora_rank=config.get("q_lora_rank"),
        kv_lora_rank=config.size("kv_lora_rank"),
        qk_nope_head_dim=nope_dim,
        qk_rope_head_dim=rope_dim,
        v_head_dim=config.size("v_head_dim"),
        rope=rope,
        softmax_scale=yarn_mscale**2 * (nope_dim + rope_dim) ** -0.5,
    )
