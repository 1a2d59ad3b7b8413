"""Describes Qwen2 and Qwen2.5 models, whose layers are Llama's with a bias on Q, K and V."""

from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.rope import read_rope
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family("Qwen2ForCausalLM")
DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
SUPPORTED = common.SUPPORTED | {"qk_norm": False}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a Qwen2 or Qwen2.5 config.json describes."""
    # transformers clears a Qwen's sliding_window unless use_sliding_window, which is refused.
    config = config.with_defaults(DEFAULTS).without("sliding_window")
    rope = read_rope(config)
    config.refuse_other_values(SUPPORTED)
    attention = common.read_attention(config, qkv_bias=True)
    # vLLM's Qwen2 takes this for the head size, whatever the config says.
    if attention.head_dim != config.size("hidden_size") // attention.num_attention_heads:
        raise config.error(f"vLLM cannot run this family with head_dim={attention.head_dim}")
    layers = common.pre_norm_layers(config, attention, common.read_dense_mlp(config))
    return common.model_spec(FAMILY, config, layers, rope)
