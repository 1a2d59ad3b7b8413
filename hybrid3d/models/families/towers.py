"""Lists the tensors of the vision transformers that several families share."""

from dataclasses import replace
from typing import Any

from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.vision import Encoder, TowerTensors, VisionSpec

QWEN = "model.visual"
QWEN_DEFAULTS = {"in_channels": 3, "spatial_merge_size": 2, "temporal_patch_size": 2}
QWEN3_DEFAULTS = QWEN_DEFAULTS | {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "patch_size": 16,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}
SIGLIP_DEFAULTS = {
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_channels": 3,
    "image_size": 224,
}
MROPE = "mrope_section", "mrope_interleaved"
ROPE_KEYS = "rope_scaling", "rope_parameters"


def vision_config(config: HFConfig, defaults: dict[str, Any]) -> HFConfig:
    """Return the tower's part of a multimodal config."""
    if not isinstance(values := config.get("vision_config") or {}, dict):
        raise config.error("vision_config must be an object")
    return HFConfig(defaults | values, f"{config.source}: vision_config")


def without_mrope(text: HFConfig) -> HFConfig:
    """Return a text config with the plain RoPE that M-RoPE's three axes make on text."""
    for key in ROPE_KEYS:
        if isinstance(rope := text.get(key), dict):
            plain = {name: value for name, value in rope.items() if name not in MROPE}
            plain |= {name: "default" for name, value in plain.items() if value == "mrope"}
            text = text.with_values(**{key: plain})
    return text


def mrope_section(text: HFConfig, default: list[int]) -> list[int]:
    """Return how many of RoPE's frequencies follow time, height and width."""
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    section = rope.get("mrope_section", default)
    if not (isinstance(section, list) and list(map(type, section)) == [int] * 3):
        raise text.error(f"mrope_section must be three integers (got {section!r:.200})")
    return section


def num_frequencies(model: ModelSpec) -> int:
    rope = next(filter(None, (layer.mixer.rope for layer in model.layers)))
    return rope.rotary_dim // 2


def qwen_encoder(tensors: TowerTensors, vision: HFConfig, gated: bool) -> Encoder:
    """Add the patch embedding and the attention that all of Qwen's towers have."""
    hidden = vision.size("hidden_size")
    patch = vision.size("patch_size")
    channels = vision.size("in_channels")
    frames = vision.size("temporal_patch_size")
    kernel = channels, frames, patch, patch
    tensors.module(f"{QWEN}.patch_embed.proj", hidden, *kernel, bias=not gated)
    for index in range(vision.size("depth")):
        block = f"{QWEN}.blocks.{index}"
        tensors.module(f"{block}.norm1", hidden, bias=not gated)
        tensors.module(f"{block}.norm2", hidden, bias=not gated)
        tensors.linear(f"{block}.attn.qkv", 3 * hidden, hidden)
        tensors.linear(f"{block}.attn.proj", hidden, hidden)
        width = vision.size("intermediate_size")
        for name in ["gate_proj", "up_proj"] if gated else ["linear_fc1"]:
            tensors.linear(f"{block}.mlp.{name}", width, hidden)
        tensors.linear(f"{block}.mlp.{'down_proj' if gated else 'linear_fc2'}", hidden, width)
    return Encoder(
        layers=vision.size("depth"),
        hidden_size=hidden,
        mlp_width=vision.size("intermediate_size") * (2 if gated else 1),
        patch_size=patch,
        patch_values=channels * frames * patch**2,
        patches_per_token=vision.size("spatial_merge_size") ** 2,
        saved_hidden_states=14 if gated else 10,  # The gated towers' RMSNorm works in fp32.
    )


def with_qwen3_tower(
    model: ModelSpec, config: HFConfig, token_id: int, section: list[int], deepstack: int = 0
) -> ModelSpec:
    """Return a text model with the tower of Qwen3-VL and Qwen3.5, and their interleaved M-RoPE."""
    vision = vision_config(config, QWEN3_DEFAULTS)
    tensors = TowerTensors()
    encoder = qwen_encoder(tensors, vision, gated=False)
    hidden = encoder.hidden_size
    tensors.module(f"{QWEN}.pos_embed", vision.size("num_position_embeddings"), hidden, bias=False)
    merged = hidden * encoder.patches_per_token
    norm_sizes = {f"deepstack_merger_list.{index}": merged for index in range(deepstack)}
    for merger, norm_size in ({"merger": hidden} | norm_sizes).items():
        tensors.module(f"{QWEN}.{merger}.norm", norm_size)
        tensors.linear(f"{QWEN}.{merger}.linear_fc1", merged, merged)
        tensors.linear(f"{QWEN}.{merger}.linear_fc2", vision.size("out_hidden_size"), merged)
    axes = tuple(
        index % 3 if index < 3 * section[index % 3] else 0
        for index in range(num_frequencies(model))
    )
    tower = VisionSpec(tensors, encoder, config.get("image_token_id", token_id), axes, deepstack)
    nested_names = (QWEN, QWEN), ("model.", "model.language_model.")
    return replace(model, vision=tower, nested_names=nested_names)


def siglip_encoder(
    tensors: TowerTensors, path: str, vision: HFConfig, tokens_per_tile: int
) -> Encoder:
    """Add the SigLIP encoder of Gemma 3 and SmolVLM."""
    hidden = vision.size("hidden_size")
    width = vision.size("intermediate_size")
    patch = vision.size("patch_size")
    channels = vision.size("num_channels")
    patches = (vision.size("image_size") // patch) ** 2
    tensors.module(f"{path}.embeddings.patch_embedding", hidden, channels, patch, patch)
    tensors.module(f"{path}.embeddings.position_embedding", patches, hidden, bias=False)
    for index in range(layers := vision.size("num_hidden_layers")):
        layer = f"{path}.encoder.layers.{index}"
        tensors.module(f"{layer}.layer_norm1", hidden)
        tensors.module(f"{layer}.layer_norm2", hidden)
        for name in "q_proj", "k_proj", "v_proj", "out_proj":
            tensors.linear(f"{layer}.self_attn.{name}", hidden, hidden)
        tensors.linear(f"{layer}.mlp.fc1", width, hidden)
        tensors.linear(f"{layer}.mlp.fc2", hidden, width)
    tensors.module(f"{path}.post_layernorm", hidden)
    return Encoder(
        layers=layers,
        hidden_size=hidden,
        mlp_width=width,
        patch_size=patch,
        patch_values=channels * patch**2,
        patches_per_token=patches // tokens_per_tile,
        windowed_layers=layers,
        window=patches,
    )
