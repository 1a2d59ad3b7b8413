"""Describes SmolVLM and Idefics3 models: Llama, after a SigLIP tower that reads tiles."""

from dataclasses import replace

from hybrid3d.models.families import common, llama, towers
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.vision import TowerTensors, VisionSpec

ENCODER, CONNECTOR = "model.vision_model", "model.connector"
FAMILY = replace(
    llama.FAMILY,
    untrained=(f"{ENCODER}.", f"{CONNECTOR}."),
    made_for_images=True,
    text_module="text_model",
)
NESTED_NAMES = (ENCODER, ENCODER), (CONNECTOR, CONNECTOR), ("model.", "model.text_model.")
VISION_DEFAULTS = towers.SIGLIP_DEFAULTS | {"hidden_size": 1152, "patch_size": 32}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a SmolVLM or Idefics3 config.json describes."""
    config = config.with_defaults({"tie_word_embeddings": False})
    text = common.text_config(config, "llama")
    HFConfig(config.get("text_config"), text.source).refuse_other_values({"model_type": "llama"})
    model = llama.describe(text.with_defaults({"rms_norm_eps": 1e-5}))

    vision = towers.vision_config(config, VISION_DEFAULTS)
    merged_patches = config.size("scale_factor", 2) ** 2
    patches = (vision.size("image_size") // vision.size("patch_size")) ** 2
    tensors = TowerTensors()
    encoder = towers.siglip_encoder(tensors, ENCODER, vision, max(1, patches // merged_patches))
    merged = encoder.hidden_size * merged_patches
    tensors.linear(f"{CONNECTOR}.modality_projection.proj", model.hidden_size, merged, bias=False)
    tower = VisionSpec(tensors, encoder, config.get("image_token_id", 128257), tile_axis=1)
    return replace(model, family=FAMILY, vision=tower, nested_names=NESTED_NAMES)
