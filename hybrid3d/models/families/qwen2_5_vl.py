"""Describes Qwen2.5-VL models: Qwen2.5 with M-RoPE in sections, and a tower with windows."""

from dataclasses import replace

from hybrid3d.models.families import common, qwen2, towers
from hybrid3d.models.families.towers import QWEN
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.vision import TowerTensors, VisionSpec

FAMILY = replace(qwen2.FAMILY, untrained=(f"{QWEN}.",), made_for_images=True)
DEFAULTS = {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_window_layers": 80,
}
VISION_DEFAULTS = towers.QWEN_DEFAULTS | {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "patch_size": 14,
    "out_hidden_size": 3584,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a Qwen2.5-VL config.json describes."""
    text = _text_config(config).with_defaults(DEFAULTS)
    model = qwen2.describe(towers.without_mrope(text))
    section = towers.mrope_section(text, [16, 24, 24])
    if sum(section) != towers.num_frequencies(model):
        raise text.error(f"mrope_section={section} must add up to half of a head's size")
    axes = tuple(axis for axis, count in enumerate(section) for _ in range(count))

    vision = towers.vision_config(config, VISION_DEFAULTS)
    tensors = TowerTensors()
    encoder = towers.qwen_encoder(tensors, vision, gated=True)
    windowed = set(range(encoder.layers)).difference(vision.get("fullatt_block_indexes"))
    window = (vision.size("window_size") // encoder.patch_size) ** 2
    encoder = encoder._replace(windowed_layers=len(windowed), window=window)
    merged = encoder.hidden_size * encoder.patches_per_token
    tensors.module(f"{QWEN}.merger.ln_q", encoder.hidden_size, bias=False)
    tensors.linear(f"{QWEN}.merger.mlp.0", merged, merged)
    tensors.linear(f"{QWEN}.merger.mlp.2", vision.size("out_hidden_size"), merged)
    tower = VisionSpec(tensors, encoder, config.get("image_token_id", 151655), axes)
    return replace(model, family=FAMILY, vision=tower, nested_names=((QWEN, "visual"),))


def _text_config(config: HFConfig) -> HFConfig:
    """Return the text model's settings, which the published files have at the top level."""
    if not config.get("text_config"):
        return (
            config.without("vision_config").without("text_config").with_values(model_type="qwen2")
        )
    text = common.text_config(config, "qwen2")
    tied = text.get("tie_word_embeddings") or config.get("text_config").get("tie_word_embeddings")
    return text.with_values(tie_word_embeddings=bool(tied))
