"""Turns a Hugging Face config.json into a `ModelSpec`, with one module for each model family."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybrid3d.models.families import deepseek_v3, llama, qwen2, qwen3, qwen3_moe
from hybrid3d.models.hf_config import HFConfig, read_json
from hybrid3d.models.spec import Head, ModelSpec

FAMILIES: dict[str, Callable[[HFConfig], ModelSpec]] = {  # by `model_type`
    "llama": llama.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
    "deepseek_v3": deepseek_v3.describe,
}


def read_model_spec(folder: Path, head: Head = "tokens") -> ModelSpec:
    """Return the architecture that the config.json in a model's folder describes."""
    return describe(read_json(folder / "config.json"), head, str(folder / "config.json"))


def describe(config: dict[str, Any], head: Head = "tokens", source: str = "config") -> ModelSpec:
    """Return the architecture that a Hugging Face config describes; `source` names it in errors."""
    settings, model_type = HFConfig(config, source), config.get("model_type", "")
    if model_type not in FAMILIES:
        supported = ", ".join(FAMILIES)
        raise settings.error(f"model_type {model_type!r} is not supported; these are: {supported}")
    model = FAMILIES[model_type](settings)
    return replace(model, head=head, tied=model.tied and head == "tokens")
