"""Reads and describes LoRA adapters in the form in which PEFT stores them."""

from pathlib import Path
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.models.hf_config import HFConfig, read_json
from hybrid3d.models.lora import A, B, LoraConfig
from hybrid3d.models.pieces import Region
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.storage import unnested
from hybrid3d.models.tensor_files import TensorFiles, open_file
from hybrid3d.models.weights import Shape

CONFIG, TENSORS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
SUPPORTED: dict[str, Any] = {
    "peft_type": "LORA",
    "bias": "none",
    **dict.fromkeys(["use_dora", "use_rslora", "use_qalora", "lora_bias", "fan_in_fan_out"], False),
    **{name: {} for name in ("rank_pattern", "alpha_pattern")},
    **dict.fromkeys(["layer_replication", "alora_invocation_tokens"]),
}
KEEP_THE_BASE = (
    True,
    False,
    "gaussian",
    "eva",
    "orthogonal",
)  # PEFT's other ways to begin change it.


def _headers(folder: Path) -> dict[str, tuple[str, Shape]]:
    """Return the key and the shape of each of a folder's tensors, by hybrid3d's name for it."""
    file = open_file(folder / TENSORS, "numpy")
    return {
        unnested(key.removeprefix(PREFIX)): (key, tuple(file.get_slice(key).get_shape()))
        for key in file.offset_keys()
    }


def read_lora(folder: Path) -> LoraConfig:
    """Return the adapters that a PEFT folder has."""
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} has no {CONFIG}; `hybrid3d export` makes one of a checkpoint")
    config = HFConfig(read_json(folder / CONFIG), str(folder / CONFIG))
    config.refuse_other_values(SUPPORTED)
    if (init := config.get("init_lora_weights", True)) not in KEEP_THE_BASE:
        raise config.error(f"init_lora_weights={init!r:.200} is not supported")
    if type(alpha := config.get("lora_alpha")) not in (int, float):
        raise config.error(f"lora_alpha must be a number (got {alpha!r:.200})")
    named = (name.removesuffix(f"{A}.weight") for name in _headers(folder) if A in name)
    return LoraConfig(config.size("r"), alpha, frozenset(named))


def adapter_files(folder: Path, model: ModelSpec) -> TensorFiles:
    """Open a PEFT folder's tensors, after checking them against the model's adapters."""
    assert model.lora
    headers, base = _headers(folder), model.base.shapes()
    shapes = {name: shape for name, shape in model.shapes().items() if name not in base}
    for name, (key, shape) in headers.items():
        if shapes.get(name) != shape:
            raise InputError(f"{folder / TENSORS}: the model has no place for {key} {shape}")
    for name in sorted({f"{module}{B}.weight" for module in model.lora.targets} - headers.keys()):
        raise InputError(f"{folder / TENSORS}: {name} is missing")
    stored = ((Region.whole(name, shape), TENSORS, key) for name, (key, shape) in headers.items())
    return TensorFiles(folder, stored)


def module_name(model: ModelSpec, module: str) -> str:
    """Return a module by its name in the class that the model's files are of."""
    if not model.vision or module.startswith(model.family.untrained):
        return module
    return module.replace("model.", f"model.{model.family.text_module}.", 1)


def adapter_config(model: ModelSpec, base: str) -> dict[str, Any]:
    """Return the adapter_config.json of a model's adapters. `base` is the model's path or id."""
    assert model.lora
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": model.lora.rank,
        "lora_alpha": model.lora.alpha,
        "lora_dropout": 0.0,
        "target_modules": sorted(module_name(model, module) for module in model.lora.targets),
    }
