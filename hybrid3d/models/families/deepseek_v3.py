"""Describes DeepSeek-V3 models, which have MLA, and experts after a few dense layers."""

from dataclasses import replace
from math import log
from typing import Any

from hybrid3d.models.attention import MLAConfig
from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.layer import LayerSpec
from hybrid3d.models.mlp import DenseMLPConfig, GroupedRouting, MoEConfig
from hybrid3d.models.rope import RopeSupport, read_rope
from hybrid3d.models.spec import Family, ModelSpec

ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
FAMILY = Family("DeepseekV3ForCausalLM", for_vllm=ROUTING | {"moe_router_dtype": "float32"})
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
    """Return the architecture that a DeepSeek-V3 config.json describes."""
    config = config.with_defaults(DEFAULTS)
    rope = read_rope(config, ROPE)
    config.refuse_other_values(SUPPORTED)
    return common.model_spec(FAMILY, config, _read_layers(config, _read_mla(config, rope)), rope)


def _read_layers(config: HFConfig, mla: MLAConfig) -> list[LayerSpec]:
    num_dense = config.get("first_k_dense_replace") or 0
    if num_dense >= config.size("num_hidden_layers"):
        return common.pre_norm_layers(config, mla, common.read_dense_mlp(config))
    moe = _read_moe(config)
    mlp = DenseMLPConfig(config.size("intermediate_size", moe.intermediate_size))
    dense, sparse = (common.pre_norm_layers(config, mla, each) for each in (mlp, moe))
    return dense[:num_dense] + sparse[num_dense:]


def _read_mla(config: HFConfig, rope: dict[str, Any]) -> MLAConfig:
    nope_dim, rope_dim = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    yarn_mscale = 1 + 0.1 * rope.get("mscale_all_dim", 0) * log(max(1, rope.get("factor", 1)))
    return MLAConfig(
        num_attention_heads=config.size("num_attention_heads"),
        q_lora_rank=config.get("q_lora_rank"),
        kv_lora_rank=config.size("kv_lora_rank"),
        qk_nope_head_dim=nope_dim,
        qk_rope_head_dim=rope_dim,
        v_head_dim=config.size("v_head_dim"),
        softmax_scale=yarn_mscale**2 * (nope_dim + rope_dim) ** -0.5,
    )


def _read_moe(config: HFConfig) -> MoEConfig:
    moe = common.read_moe(config, config.size("n_routed_experts"))
    return replace(
        moe,
        shared_intermediate_size=config.size("n_shared_experts") * moe.intermediate_size,
        grouped_routing=GroupedRouting(
            config.size("n_group"), config.size("topk_group"), config.get("routed_scaling_factor")
        ),
    )
