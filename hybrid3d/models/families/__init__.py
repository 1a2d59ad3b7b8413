"""Turns a Hugging Face config.json into a `ModelSpec`, with one module for each model family."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybrid3d.models.families import (
    deepseek_v3,
    gemma3,
    glm4_moe,
    gpt_oss,
    llama,
    mistral,
    olmo3,
    qwen2,
    qwen2_5_vl,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    smolvlm,
)
from hybrid3d.models.hf_config import HFConfig, overridden, read_json
from hybrid3d.models.spec import Head, ModelSpec

FAMILIES: dict[str, Callable[[HFConfig], ModelSpec]] = {  # by `model_type`
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_next": qwen3_next.describe,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_text": qwen3_5.describe_text,
    "qwen3_5_moe": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe_text,
    "deepseek_v3": deepseek_v3.describe,
    "kimi_k2": deepseek_v3.describe,
    "glm4_moe": glm4_moe.describe,
    "gpt_oss": gpt_oss.describe,
    "gemma3": gemma3.describe,
    "gemma3_text": gemma3.describe_text,
    "olmo3": olmo3.describe,
    "qwen2_5_vl": qwen2_5_vl.describe,
    "qwen3_vl": qwen3_vl.describe,
    "qwen3_vl_moe": qwen3_vl.describe,
    "idefics3": smolvlm.describe,
    "smolvlm": smolvlm.describe,
}


def read_model_spec(
    folder: Path, head: Head = "tokens", overrides: Mapping[str, Any] | None = None
) -> ModelSpec:
    """Return the architecture that the config.json in a model's folder describes."""
    source = f"{folder / 'config.json'}{', with override_config' * bool(overrides)}"
    return describe(overridden(read_json(folder / "config.json"), overrides or {}), head, source)


def describe(config: dict[str, Any], head: Head = "tokens", source: str = "config") -> ModelSpec:
    """Return the architecture that a Hugging Face config describes; `source` names it in errors."""
    settings, model_type = HFConfig(config, source), config.get("model_type", "")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        supported = ", ".join(FAMILIES)
        raise settings.error(f"model_type {model_type!r} is not supported; these are: {supported}")
    model = FAMILIES[model_type](settings)
    return replace(model, head=head, tied=model.tied and head == "tokens", config=config)
