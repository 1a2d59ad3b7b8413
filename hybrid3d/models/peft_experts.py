"""Maps the adapters of routed experts to the two forms that PEFT's files have them in.

With transformers 5, PEFT adapts a parameter that stacks all experts. Its A is [experts x rank,
inputs], and its B is [outputs, rank x experts]. Older files have a module for each expert's matrix.
PEFT loads those by joining gate and up into one adapter of twice the rank, and so does this.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from hybrid3d.models.lora import (
    DOWN,
    GATE_UP,
    A,
    B,
    LoraConfig,
    modules_by_expert,
    stacked_name,
)
from hybrid3d.models.weights import Shape, Weight

ONE_EXPERT = re.compile(r"(.+)\.experts\.\d+\.(gate|up|down)_proj")
WRAPPER = re.compile(r"(.+)\.experts(\.base_layer)?")
DOUBLED = r".*\.gate_up_proj"  # PEFT's key in `rank_pattern` and `alpha_pattern`
ALL = slice(None)


class Block(NamedTuple):
    """Says that a part of one of hybrid3d's tensors is a part of one of PEFT's."""

    name: str
    place: tuple[slice, slice]
    source: str
    source_shape: Shape
    source_place: tuple[slice, slice] = (ALL, ALL)


def doubling(rank: int, alpha: float) -> dict[str, Any]:
    """Return the settings by which PEFT gives gate and up twice the rank, at the same scale."""
    return {"rank_pattern": {DOUBLED: 2 * rank}, "alpha_pattern": {DOUBLED: 2 * alpha}}


def wrapper(target: str, lora: LoraConfig) -> str:
    """Return PEFT's module for a stacked parameter. That of down wraps that of gate and up."""
    mlp = target.rpartition(".experts.")[0]
    is_wrapped = target.endswith(GATE_UP) and mlp + DOWN in lora.targets
    return f"{mlp}.experts.base_layer" if is_wrapped else f"{mlp}.experts"


def target_of(module: str, modules: Collection[str], parameters: Collection[str]) -> str:
    """Return what one of a folder's `modules` adapts. `parameters` are its `target_parameters`."""
    if match := ONE_EXPERT.fullmatch(module):
        return match[1] + (DOWN if match[2] == "down" else GATE_UP)
    if not (match := WRAPPER.fullmatch(module)):
        return module
    mlp, is_wrapped = match.groups()
    if is_wrapped:
        return mlp + GATE_UP
    if f"{module}.base_layer" in modules:
        return mlp + DOWN
    names_gate_up = any(f".{mlp}{GATE_UP}".endswith(f".{name}") for name in parameters)
    return mlp + (GATE_UP if names_gate_up else DOWN)


def blocks(weight: Weight, lora: LoraConfig, stored: Collection[str]) -> Iterator[Block]:
    """Yield where a weight's adapters are, in a folder with these tensors. The rest is zero."""
    module = wrapper(stacked_name(weight), lora)
    if f"{module}{A}.weight" in stored:
        return _stacked_blocks(weight, lora.rank_of(weight), module)
    return _separate_blocks(weight, lora.rank_of(weight))


def _stacked_blocks(weight: Weight, rank: int, module: str) -> Iterator[Block]:
    count = weight.num_experts
    rows, inputs = next(iter(weight.parts.values()))
    for expert, own in enumerate(modules_by_expert(weight)):
        a = f"{module}{A}.weight", (count * rank, inputs)
        b = f"{module}{B}.weight", (len(own) * rows, count * rank)
        yield Block(f"{own[0]}{A}.weight", (ALL, ALL), *a, (_nth(expert, rank), ALL))
        for index, name in enumerate(own):
            place = _nth(index, rows), slice(expert, None, count)
            yield Block(f"{name}{B}.weight", (ALL, ALL), *b, place)


def _separate_blocks(weight: Weight, rank: int) -> Iterator[Block]:
    rows, inputs = next(iter(weight.parts.values()))
    for own in modules_by_expert(weight):
        each = rank // len(own)
        for index, name in enumerate(own):
            a, b = f"{name}{A}.weight", f"{name}{B}.weight"
            yield Block(f"{own[0]}{A}.weight", (_nth(index, each), ALL), a, (each, inputs))
            yield Block(b, (ALL, _nth(index, each)), b, (rows, each))


def _nth(index: int, size: int) -> slice:
    return slice(index * size, (index + 1) * size)
