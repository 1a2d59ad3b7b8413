"""Reads and describes LoRA adapters in the form in which PEFT stores them."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybrid3d.errors import InputError
from hybrid3d.models import peft_experts
from hybrid3d.models.hf_config import HFConfig, read_json
from hybrid3d.models.lora import A, B, LoraConfig, can_adapt, is_stacked, stacked_name
from hybrid3d.models.pieces import Region
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.storage import unnested
from hybrid3d.models.tensor_files import TensorFiles, open_file
from hybrid3d.models.weights import Shape

if TYPE_CHECKING:
    from torch import Tensor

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
    if (init := config.get("init_lora_weights", True)) not in KEEP_THE_BASE:
        raise config.error(f"init_lora_weights={init!r:.200} is not supported")
    if type(alpha := config.get("lora_alpha")) not in (int, float):
        raise config.error(f"lora_alpha must be a number (got {alpha!r:.200})")
    rank = config.size("r")
    doubling = peft_experts.doubling(rank, alpha)
    doubled = all(config.get(name) == value for name, value in doubling.items())
    config.refuse_other_values(SUPPORTED | doubling if doubled else SUPPORTED)
    modules = {name.removesuffix(f"{A}.weight") for name in _headers(folder) if A in name}
    parameters = [unnested(str(name)) for name in config.get("target_parameters") or []]
    targets = frozenset(peft_experts.target_of(each, modules, parameters) for each in modules)
    doubled = doubled or any(map(peft_experts.ONE_EXPERT.fullmatch, modules))
    return LoraConfig(rank, alpha, targets, doubled=doubled)


class _AdapterFiles(TensorFiles):
    """Reads a PEFT folder's tensors, and puts those of routed experts together from `blocks`."""

    def __init__(
        self,
        folder: Path,
        stored: Iterable[tuple[Region, str, str]],
        blocks: Iterable[peft_experts.Block],
        shapes: dict[str, Shape],
    ) -> None:
        super().__init__(folder, stored)
        self._shapes = shapes
        self._blocks: dict[str, list[peft_experts.Block]] = defaultdict(list)
        for block in blocks:
            self._blocks[block.name].append(block)

    def has(self, region: Region) -> bool:
        return region.name in self._blocks or super().has(region)

    def read_into(self, region: Region, out: "Tensor") -> None:
        if region.name not in self._blocks:
            return super().read_into(region, out)
        whole = out.new_zeros(self._shapes[region.name])
        for block in self._blocks[region.name]:
            whole[block.place] = self._slice(TENSORS, block.source)[block.source_place]
        part = whole[region.top : region.bottom, region.left : region.right]
        out.view(part.shape).copy_(part)


def adapter_files(folder: Path, model: ModelSpec) -> TensorFiles:
    """Open a PEFT folder's tensors, after checking them against the model's adapters."""
    assert model.lora
    lora = model.lora
    headers, base = _headers(folder), model.base.shapes()
    shapes = {name: shape for name, shape in model.shapes().items() if name not in base}
    blocks: list[peft_experts.Block] = []
    for weight in model.base.weights():
        if weight.num_experts and can_adapt(weight) and stacked_name(weight) in lora.targets:
            blocks += peft_experts.blocks(weight, lora, headers)
    of_experts = {block.source: block.source_shape for block in blocks}
    assembled = {block.name for block in blocks}
    places = {name: shapes[name] for name in shapes.keys() - assembled} | of_experts
    for name, (key, shape) in headers.items():
        if places.get(name) != shape:
            raise InputError(f"{folder / TENSORS}: the model has no place for {key} {shape}")
    needed = {f"{module}{B}.weight" for module in lora.targets if not is_stacked(module)}
    for name in sorted((needed | of_experts.keys()) - headers.keys()):
        raise InputError(f"{folder / TENSORS}: {name} is missing")
    stored = [
        (Region.whole(name, shape), TENSORS, key)
        for name, (key, shape) in headers.items()
        if name not in of_experts
    ]
    by_key = (block._replace(source=headers[block.source][0]) for block in blocks)
    return _AdapterFiles(folder, stored, by_key, shapes)


def module_name(model: ModelSpec, module: str) -> str:
    """Return a module by its name in the class that the model's files are of."""
    if not model.vision or module.startswith(model.family.untrained):
        return module
    return module.replace("model.", f"model.{model.family.text_module}.", 1)


def adapter_config(model: ModelSpec, base: str) -> dict[str, Any]:
    """Return the adapter_config.json of a model's adapters. `base` is the model's path or id."""
    assert model.lora
    targets = sorted(module_name(model, module) for module in model.lora.targets)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": model.lora.rank,
        "lora_alpha": model.lora.alpha,
        "lora_dropout": 0.0,
        "target_modules": [name for name in targets if not is_stacked(name)],
    }
    if model.lora.adapts_experts:
        config["target_parameters"] = [name for name in targets if is_stacked(name)]
    if model.lora.doubled:
        config |= peft_experts.doubling(model.lora.rank, model.lora.alpha)
    return config
