"""Describes Gemma 3 text models: windows with their own RoPE, four norms a layer, and GeGLU."""

from dataclasses import replace

from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.layer import LayerSpec
from hybrid3d.models.rope import by_layer_type
from hybrid3d.models.spec import Family, ModelSpec

VISION = "vision_tower.", "multi_modal_projector."
FAMILY = Family("Gemma3ForCausalLM", untrained=(*VISION, *(f"model.{name}" for name in VISION)))
DEFAULTS = {  # The files of the multimodal models leave most of these out.
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
SUPPORTED = common.supported_besides("hidden_act") | {
    **dict.fromkeys(["final_logit_softcapping", "attn_logit_softcapping"]),
    "hidden_activation": "gelu_pytorch_tanh",
    "use_bidirectional_attention": False,
}


def describe(config: HFConfig) -> ModelSpec:
    """Return the text model that a Gemma 3 config.json describes, beside a vision tower."""
    model = describe_text(common.text_config(config, "gemma3_text"))
    return replace(model, nested_names=(("", "language_model."),))


def describe_text(config: HFConfig) -> ModelSpec:
    """Return the architecture that the config of a Gemma 3 text model describes."""
    config = config.with_defaults(DEFAULTS)
    config.refuse_other_values(SUPPORTED)
    scale = config.size("query_pre_attn_scalar") ** -0.5
    by_type = {
        kind: common.read_attention(own, qk_norm="head", softmax_scale=scale)
        for kind, own in by_layer_type(config, config.get("rope_local_base_freq", 1e4)).items()
    }
    by_type[common.SLIDING] = common.with_window(config, by_type[common.SLIDING])
    types = common.every_nth_full(config, config.size("sliding_window_pattern", 6), common.SLIDING)
    norm = common.read_norm(config, zero_centered=True)
    mlp = common.read_dense_mlp(config, activation="geglu")
    layers = [
        LayerSpec(norm, x, norm, mlp, norm) for x in common.read_mixers(config, by_type, types)
    ]
    model = common.model_spec(FAMILY, config, layers)
    return replace(model, embedding_scale=model.hidden_size**0.5)
