"""Resolves verl's two sets of LoRA keys against a model."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hybrid3d.config import Config
from hybrid3d.config.copies import with_resolved
from hybrid3d.config.keys import ACTOR
from hybrid3d.errors import InputError
from hybrid3d.job.role import AdapterInit
from hybrid3d.models.hf_config import read_json
from hybrid3d.models.hub import SUMMARY
from hybrid3d.models.lora import LoraConfig, can_adapt, is_stacked, modules_of, stacked_name
from hybrid3d.models.peft_folder import CONFIG, read_lora
from hybrid3d.models.spec import ModelSpec
from hybrid3d.runs.folder import starting_checkpoint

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
    stacked: str = ""  # for a routed expert's, the parameter that has it in transformers

    @property
    def target(self) -> str:
        """Return what would get its adapter."""
        return self.stacked or self.names[0]


def _modules(model: ModelSpec) -> Iterator[Module]:
    """Yield the matrices of the model's layers."""
    weights = (w for index in range(model.num_layers) for w in model.layer_weights(index))
    for weight in (weight for weight in weights if weight.is_matrix):
        modules, fused = modules_of(weight), weight.megatron.removesuffix(".weight")
        stacked = stacked_name(weight) if weight.num_experts else ""
        adaptable = can_adapt(weight)
        if stacked:
            fused = fused.replace("gate_and_up", "linear_fc1").replace("down", "linear_fc2")
        for module in modules:
            canonical = CANONICAL.get(module.rpartition(".")[2], "")
            yield Module((module, fused, canonical, stacked), adaptable, stacked=stacked)
    for weight in filter(can_adapt, model.tower_weights()):
        yield Module(tuple(modules_of(weight)), adaptable=True, in_tower=True)


@cache  # re remembers no failure, and a model may have 70,000 experts' matrices.
def _regex(pattern: str) -> re.Pattern[str] | None:
    with suppress(re.error):
        return re.compile(pattern)
    return None


def _matches(pattern: str, module: Module) -> bool:
    """Match as PEFT does, by a name's end or a regular expression, or as Megatron, by wildcards."""
    if pattern == "all-linear":
        return True
    if (regex := _regex(pattern)) and any(map(regex.fullmatch, {module.names[0], module.target})):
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
    parameters: tuple[str, ...],
    frozen_experts: bool,
) -> tuple[frozenset[str], list[str]]:
    """Return the targeted modules that get adapters, and notices about the others."""
    modules = list(_modules(model))
    for pattern in targets if given else ():
        if not any(_matches(pattern, module) for module in modules):
            raise InputError(f"{key}: no matrix of the model's layers is named {pattern!r:.200}")
    stacked = {name for pattern in parameters for name in _parameters(pattern, modules)}
    named = [m for m in modules if m.stacked in stacked or any(_matches(p, m) for p in targets)]
    named = [m for m in named if not any(_matches(pattern, m) for pattern in excluded)]
    named = [m for m in named if not (frozen_tower and m.in_tower)]
    in_part = {m.stacked for m in set(modules) - set(named) if m.stacked}
    adapted = frozenset(module.target for module in named if module.adaptable) - in_part
    if stacked and stacked.isdisjoint(module.stacked for module in named):
        raise InputError(f"{MODEL}.exclude_modules excludes all that target_parameters names")
    if not adapted:
        raise InputError(f"{key} leaves no matrix that can have an adapter")
    idle = (p for p in excluded if not any(_matches(p, module) for module in modules))
    notices = [f"no effect (no matrix has this name): {p!r} in exclude_modules" for p in idle]
    others = frozenset(target for target in adapted if not is_stacked(target))
    if frozen_experts and others and others != adapted and not parameters:
        adapted = others
        notices.append(
            "the routed experts stay frozen, as they have no LoRA adapters in the checkpoint that "
            "this run resumes; a new run would adapt them"
        )
    if kinds := _kinds(m for m in named if not m.adaptable):
        notices.append(f"these matrices cannot have LoRA adapters, and stay frozen: {kinds}")
    if kinds := _kinds(m for m in named if m.stacked in in_part):
        notices.append(
            "a layer's routed experts get LoRA adapters all together, and gate_proj only with "
            f"up_proj, so these stay frozen: {kinds}"
        )
    return adapted, notices


def _parameters(pattern: str, modules: list[Module]) -> set[str]:
    """Return the stacked experts' matrices whose names end in `pattern`, as PEFT matches them."""
    if found := {m.stacked for m in modules if f".{m.stacked}".endswith(f".{pattern}")} - {""}:
        return found
    if not any(module.stacked for module in modules):
        raise InputError(f"{MODEL}.target_parameters is set, but the model has no routed experts")
    raise InputError(
        f"{MODEL}.target_parameters: no matrix of the model's routed experts is named "
        f"{pattern!r:.200}; they are mlp.experts.gate_up_proj and mlp.experts.down_proj"
    )


def _kinds(modules: Iterable[Module]) -> str:
    """List the modules' names without the numbers of layers and experts."""
    names = (re.sub(r"model\.layers\.|\d+\.", "", module.names[0]) for module in modules)
    return ", ".join(dict.fromkeys(names))


def _absolute(path: str) -> Path:
    return Path(path).expanduser().resolve()


def with_resumed_targets(config: Config) -> Config:
    """Return the config with its routed experts frozen, if they are so in the run that it resumes.

    The same targets once left them out. Planning must know, as their adapters take much memory.
    """
    if not config.lora_spelling:
        return config
    # A checkpoint that is damaged, or has no adapters, is refused when the run opens it.
    with suppress(InputError, OSError, LookupError, TypeError, AttributeError):
        if start := starting_checkpoint(config.trainer):
            targets = read_json(start / SUMMARY)["lora"]["targets"]
            frozen = not any(map(is_stacked, targets))
            return with_resolved(config, {"resumes_frozen_experts": frozen})
    return config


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
        parameters=() if megatron else tuple(model.target_parameters),
        frozen_experts=config.resumes_frozen_experts,
    )
    lora = LoraConfig(rank, alpha, targets, fused=megatron and own.type != "canonical_lora")
    return Adapted(replace(base, lora=lora), init, notices)


_read_lora = cache(read_lora)
