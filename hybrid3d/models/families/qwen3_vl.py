"""Describes Qwen3-VL models, dense or with experts: Qwen3 with M-RoPE and DeepStack."""

from dataclasses import replace

from hybrid3d.models.families import common, qwen3, qwen3_moe, towers
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.spec import ModelSpec

UNTRAINED = (f"{towers.QWEN}.",)
DENSE = replace(qwen3.FAMILY, untrained=UNTRAINED, made_for_images=True)
MOE = replace(
    qwen3_moe.FAMILY, untrained=UNTRAINED, made_for_images=True, stacked_experts="transposed"
)
# transformers tells the order of the experts' matrices by their shape, so none may be square.
SQUARE_MOE = replace(MOE, stacked_experts="stacked")
DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}
SUPPORTED = {"use_sliding_window": False, "norm_topk_prob": True}  # transformers reads neither.


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a Qwen3-VL config.json describes."""
    dense = config.get("model_type") == "qwen3_vl"
    config = config.with_defaults({"tie_word_embeddings": False})
    text = common.text_config(config, "qwen3" if dense else "qwen3_moe").with_defaults(DEFAULTS)
    text.refuse_other_values(SUPPORTED)
    plain = towers.without_mrope(text)
    if dense:
        model = replace(qwen3.describe(plain), family=DENSE)
    else:
        plain = plain.with_defaults({"num_key_value_heads": 16, "norm_topk_prob": True})
        model = qwen3_moe.describe(plain)
        width = plain.size("moe_intermediate_size")
        is_square = model.hidden_size in (width, 2 * width)
        model = replace(model, family=SQUARE_MOE if is_square else MOE)
    vision = towers.vision_config(config, {"deepstack_visual_indexes": [8, 16, 24]})
    deepstack = len(vision.get("deepstack_visual_indexes"))
    section = towers.mrope_section(text, [24, 20, 20])
    return towers.with_qwen3_tower(model, config, 151655, section, deepstack)
