"""Describes Qwen3-MoE models, which have Qwen3's attention and routed experts in every layer."""

from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.rope import read_rope
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family("Qwen3MoeForCausalLM")
DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4}
SUPPORTED = common.SUPPORTED | {
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "shared_expert_intermediate_size": 0,
}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a Qwen3-MoE config.json describes."""
    # transformers clears a Qwen's sliding_window unless use_sliding_window, which is refused.
    config = config.with_defaults(DEFAULTS).without("sliding_window")
    rope = read_rope(config)
    config.refuse_other_values(SUPPORTED)
    attention = common.read_attention(config, qk_norm=True)
    # transformers 5 writes the number of experts under another name.
    moe = common.read_moe(config, config.size("num_experts", config.get("num_local_experts")))
    return common.model_spec(FAMILY, config, common.pre_norm_layers(config, attention, moe), rope)
