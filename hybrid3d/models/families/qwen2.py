"""Describes Qwen2 and Qwen2.5 models, whose layers are Llama's with a bias on Q, K and V."""

from hybrid3d.models.families import common, qwen
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family("Qwen2ForCausalLM", for_vllm={"qkv_bias": True})  # vLLM runs it as a Llama.
DEFAULTS = qwen.DEFAULTS | {"num_key_value_heads": 32}
SUPPORTED = qwen.SUPPORTED | {"qk_norm": False, "bias": False, "logit_scale": 1.0}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a Qwen2 or Qwen2.5 config.json describes."""
    config = config.with_defaults(DEFAULTS)
    config.refuse_other_values(SUPPORTED)
    attention = common.read_attention(config, qkv_bias=True)
    common.refuse_head_dim_of_its_own(config, attention)
    mixers = qwen.read_mixers(config, attention)
    layers = common.pre_norm_layers(common.read_norm(config), mixers, common.read_dense_mlp(config))
    return common.model_spec(FAMILY, config, layers)
