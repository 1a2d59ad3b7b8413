"""Describes dense Qwen3 models, whose layers are Llama's with a norm on each query and key."""

from hybrid3d.models.families import common, qwen
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family("Qwen3ForCausalLM")
DEFAULTS = qwen.DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a dense Qwen3 config.json describes."""
    config = config.with_defaults(DEFAULTS)
    config.refuse_other_values(qwen.SUPPORTED)
    mixers = qwen.read_mixers(config, common.read_attention(config, qk_norm="head"))
    layers = common.pre_norm_layers(common.read_norm(config), mixers, common.read_dense_mlp(config))
    return common.model_spec(FAMILY, config, layers)
