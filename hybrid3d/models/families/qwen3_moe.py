"""Describes Qwen3-MoE models, which have Qwen3's attention and routed experts."""

from hybrid3d.models.families import common, qwen
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family("Qwen3MoeForCausalLM")
DEFAULTS = qwen.DEFAULTS | {"num_key_value_heads": 4}
SUPPORTED = qwen.SUPPORTED | {"shared_expert_intermediate_size": 0}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a Qwen3-MoE config.json describes."""
    config = config.with_defaults(DEFAULTS)
    config.refuse_other_values(SUPPORTED)
    # In transformers, this family's window is in every layer.
    if config.get("use_sliding_window"):
        config = config.with_values(max_window_layers=0).without("layer_types")
    mixers = qwen.read_mixers(config, common.read_attention(config, qk_norm="head"))
    # transformers 5 writes the number of experts under another name.
    moe = common.read_moe(config, config.size("num_experts", config.get("num_local_experts")))
    layers = common.pre_norm_layers(common.read_norm(config), mixers, qwen.read_mlps(config, moe))
    return common.model_spec(FAMILY, config, layers)
