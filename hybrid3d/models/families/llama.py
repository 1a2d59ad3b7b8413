"""Describes Llama models, which have grouped-query attention and dense MLPs."""

from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family("LlamaForCausalLM")
DEFAULTS = {"max_position_embeddings": 2048}  # transformers' values for keys that are left out
SUPPORTED = common.supported_besides("attention_bias", "mlp_bias")


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a Llama config.json describes."""
    config = config.with_defaults(DEFAULTS)
    bias = bool(config.get("attention_bias"))
    config.refuse_other_values(SUPPORTED | {"bias": False, "qkv_bias": bias, "logit_scale": 1.0})
    attention = common.read_attention(config, qkv_bias=bias, output_bias=bias)
    mixers = common.without_windows(config, attention)
    mlp = common.read_dense_mlp(config, bias=bool(config.get("mlp_bias")))
    layers = common.pre_norm_layers(common.read_norm(config), mixers, mlp)
    return common.model_spec(FAMILY, config, layers)
