"""Describes Mistral models, whose layers are Llama's with an optional sliding window."""

from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family("MistralForCausalLM")
DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
SUPPORTED = common.SUPPORTED | {
    **dict.fromkeys(["bias", "qkv_bias", "ada_rms_norm_t_cond"], False),
    **dict.fromkeys(["layer_types", "llama_4_scaling"]),
    "logit_scale": 1.0,
}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a Mistral config.json describes."""
    config = config.with_defaults(DEFAULTS)
    config.refuse_other_values(SUPPORTED)
    attention = common.with_window(config, common.read_attention(config))
    mixers = [attention] * config.size("num_hidden_layers")
    layers = common.pre_norm_layers(common.read_norm(config), mixers, common.read_dense_mlp(config))
    return common.model_spec(FAMILY, config, layers)
