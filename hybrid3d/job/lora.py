"""Resolves verl's two sets of LoRA keys against a model."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hybrid3d.config import Config
from hybrid3d.config.keys import ACTOR
from hybrid3d.errors import InputError
from hybrid3d.job.role import AdapterInit
from hybrid3d.models.hf_config import read_json
from hybrid3d.models.lora import LoraConfig, can_adapt, modules_of
from hybrid3d.models.peft_folder import CONFIG, read_lora
from hybrid3d.models.spec import ModelSpec

MODEL = "actor_rollout_ref.model"
CANONICAL = {  # Megatron's names for the parts of a fused matrix
    **{f"{letter}_proj": f"linear_{letter}" for letter in "qkv"},
    **{f"{part}_proj": f"linear_fc1_{part}" for part in ("gate", "up")},
}


class Module(NamedTuple):
    """A matrix of a layer or of the vision tower, with the names by which a user may target it."""

    names: tuple[str, ...]  # Hugging Face's is the first
    adaptable: bool
    in_tower: bool = False


def _modules(model: ModelSpec) -> Iterator[Module]:
    """Yield the matrices of the model's layers. A layer's first expert stands for all."""
    weights = (w for index in range(model.num_layers) for w in model.layer_weights(index))
    for weight in (weight for weight in weights if weight.is_matrix):
        modules, fused = modules_of(weight), weight.megatron.removesuffix(".weight")
        if weight.num_experts:
            modules = modules[: len(modules) // weight.num_experts]
            fused = fused.replace("gate_and_up", "linear_fc1").replace("down", "linear_fc2")
        for module in modules:
            canonical = CANONICAL.get(module.rpartition(".")[2], "")
            yield Module((module, fused, canonical), can_adapt(weight))
    for weight in filter(can_adapt, model.tower_weights()):
        yield Module(tuple(modules_of(weight)), adaptable=True, in_tower=True)


def _matches(pattern: str, module: Module) -> bool:
    """Match as PEFT does, by a name's end or a regular expression, or as Megatron, by wildcards."""
    with suppress(re.error):
        if pattern == "all-linear" or re.fullmatch(pattern, module.names[0]):
            return True
    names = filter(None, module.names)
    return any(fnmatchcase(name, pattern) or name.endswith(f".{pattern}") for name in names)


@cache  # The planner's search asks for each candidate.
def _chosen(
    model: ModelSpec,
    key: str,
    targets: tuple[str, ...],
    excluded: tuple[str, ...],
    given: bool,
    frozen_tower: bool,
) -> tuple[frozenset[str], list[str]]:
    """Return the targeted modules that get adapters, and notices about the others."""
    modules = list(_modules(model))
    for pattern in targets if given else ():
        if not any(_matches(pattern, module) for module in modules):
            raise InputError(f"{key}: no matrix of the model's layers is named {pattern!r:.200}")
    named = [m for m in modules if any(_matches(pattern, m) for pattern in targets)]
    named = [m for m in named if not any(_matches(pattern, m) for pattern in excluded)]
    named = [m for m in named if not (frozen_tower and m.in_tower)]
    if not (adapted := frozenset(module.names[0] for module in named if module.adaptable)):
        raise InputError(f"{key} leaves no matrix that can have an adapter")
    others = (re.sub(r"model\.layers\.|\d+\.", "", m.names[0]) for m in named if not m.adaptable)
    idle = (p for p in excluded if not any(_matches(p, module) for module in modules))
    notices = [f"no effect (no matrix has this name): {p!r} in exclude_modules" for p in idle]
    if kinds := ", ".join(dict.fromkeys(others)):
        notices.append(f"these matrices cannot have LoRA adapters, and stay frozen: {kinds}")
    return adapted, notices


def _absolute(path: str) -> Path:
    return Path(path).expanduser().resolve()


class Adapted(NamedTuple):
    model: ModelSpec
    init: AdapterInit
    notices: list[str]


def with_adapters(config: Config, base: ModelSpec) -> Adapted:
    """Return the actor's model with the adapters that the config asks for."""
    model, own = config.model, config.model.lora
    if megatron := config.lora_spelling == "megatron":
        prefix, rank, alpha, path = f"{MODEL}.lora.", own.rank, own.alpha, own.adapter_path
    else:
        prefix, rank, alpha = f"{MODEL}.lora_", model.lora_rank, model.lora_alpha
        path = model.lora_adapter_path
    if not path and (unused := own.adapter_path or model.lora_adapter_path):
        raise InputError(f"{prefix}rank is on, so name {unused} in {prefix}adapter_path")
    folder = Path(path).expanduser() if path else None
    init = AdapterInit(folder, megatron and own.lora_A_init_method == "xavier", config.data.seed)
    if folder:
        if rank not in (0, (lora := _read_lora(folder)).rank):
            raise InputError(f"{prefix}rank={rank}, but the adapters in {path} have {lora.rank}")
        in_tower = any(module.startswith(base.family.untrained) for module in lora.targets)
        if in_tower and config.actor.freeze_vision_tower:
            raise InputError(f"{ACTOR}.freeze_vision_tower=true, but {path} has adapters for it")
        theirs = read_json(folder / CONFIG).get("base_model_name_or_path")
        same = not theirs or _absolute(theirs) == _absolute(model.path)
        other = f"the adapters in {path} were trained on {theirs}, not on {model.path}"
        return Adapted(replace(base, lora=lora), init, [] if same else [other])
    section = own if megatron else model
    targets, notices = _chosen(
        base,
        f"{prefix if megatron else f'{MODEL}.'}target_modules",
        tuple(section.target_modules),
        tuple(section.exclude_modules),
        section.target_modules != type(section)().target_modules,
        frozen_tower=megatron or config.actor.freeze_vision_tower,
    )
    lora = LoraConfig(rank, alpha, targets, fused=megatron and own.type != "canonical_lora")
    return Adapted(replace(base, lora=lora), init, notices)


_read_lora = cache(read_lora)
