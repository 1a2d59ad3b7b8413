"""Describes dense Qwen3 models, whose layers are Llama's with a norm on each query and key."""

from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.rope import read_rope
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family("Qwen3ForCausalLM")
DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a dense Qwen3 config.json describes."""
    # transformers clears a Qwen's sliding_window unless use_sliding_window, which is refused.
    config = config.with_defaults(DEFAULTS).without("sliding_window")
    rope = read_rope(config)
    config.refuse_other_values(common.SUPPORTED)
    attention, mlp = common.read_attention(config, qk_norm=True), common.read_dense_mlp(config)
    return common.model_spec(FAMILY, config, common.pre_norm_layers(config, attention, mlp), rope)
