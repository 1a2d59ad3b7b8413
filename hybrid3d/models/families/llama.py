"""Describes Llama models, which have grouped-query attention and dense MLPs, without biases."""

from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.rope import read_rope
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family("LlamaForCausalLM")
DEFAULTS = {"max_position_embeddings": 2048}  # transformers' values for keys that are left out
SUPPORTED = common.SUPPORTED | {"bias": False, "qkv_bias": False, "logit_scale": 1.0}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a Llama config.json describes."""
    config = config.with_defaults(DEFAULTS)
    rope = read_rope(config)
    config.refuse_other_values(SUPPORTED)
    attention, mlp = common.read_attention(config), common.read_dense_mlp(config)
    return common.model_spec(FAMILY, config, common.pre_norm_layers(config, attention, mlp), rope)
