"""Describes Gemma 3 models: windows with their own RoPE, four norms a layer, and GeGLU."""

from dataclasses import replace

from hybrid3d.models.families import common, towers
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.layer import LayerSpec
from hybrid3d.models.rope import by_layer_type
from hybrid3d.models.spec import Family, ModelSpec
from hybrid3d.models.vision import TowerTensors, VisionSpec

ENCODER, PROJECTOR = "model.vision_tower", "model.multi_modal_projector"
FAMILY = Family("Gemma3ForCausalLM", untrained=(f"{ENCODER}.", f"{PROJECTOR}."))
NESTED_NAMES = (
    (ENCODER, "vision_tower.vision_model"),
    (PROJECTOR, "multi_modal_projector"),
    ("", "language_model."),
)
VISION_DEFAULTS = towers.SIGLIP_DEFAULTS | {"hidden_size": 768, "patch_size": 16}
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
    """Return the architecture that a Gemma 3 config.json describes, with its vision tower."""
    model = describe_text(common.text_config(config, "gemma3_text"))
    vision = towers.vision_config(config, VISION_DEFAULTS)
    tensors = TowerTensors()
    tokens = config.size("mm_tokens_per_image", 256)
    encoder = towers.siglip_encoder(tensors, ENCODER, vision, tokens)
    projection = encoder.hidden_size, model.hidden_size
    tensors.shapes[f"{PROJECTOR}.mm_input_projection_weight"] = projection
    tensors.module(f"{PROJECTOR}.mm_soft_emb_norm", encoder.hidden_size, bias=False)
    token_id = config.get("image_token_id", config.get("image_token_index", 262144))
    tower = VisionSpec(tensors, encoder, token_id, bidirectional=True)
    return replace(model, vision=tower, nested_names=NESTED_NAMES)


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
