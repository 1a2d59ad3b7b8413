"""Describes LoRA adapters as weights beside the matrices that they adapt."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from hybrid3d.models.pieces import ParamShard
from hybrid3d.models.weights import Shape, Weight

A, B = ".lora_A", ".lora_B"  # end the names of adapters in Megatron and in vLLM
ABSORBED = ".kv_b_proj.weight"  # vLLM's decode step multiplies by it without calling its layer.
# transformers stacks a layer's routed experts in two parameters, whose names end in these.
GATE_UP, DOWN = ".experts.gate_up_proj", ".experts.down_proj"
EXPERT_ADAPTER = "_adapter"  # ends the name of the module with the A and B of stacked experts


def is_adapter(name: str) -> bool:
    """Tell whether a parameter of Megatron's or vLLM's is an adapter."""
    return name.endswith((A, B))


def modules_of(weight: Weight) -> list[str]:
    """List the Hugging Face modules whose matrices a weight fuses."""
    return [name.removesuffix(".weight") for name in weight.parts]


def modules_by_expert(weight: Weight) -> list[list[str]]:
    """List each expert's modules, for a weight that stacks experts."""
    modules = modules_of(weight)
    each = len(modules) // weight.num_experts
    return [modules[start : start + each] for start in range(0, len(modules), each)]


def stacked_name(weight: Weight) -> str:
    """Return the name of transformers' parameter for a weight that stacks experts."""
    mlp = next(iter(weight.parts)).rpartition(".experts.")[0]
    return mlp + (DOWN if weight.split == "columns" else GATE_UP)


def is_stacked(target: str) -> bool:
    """Tell whether a target of LoRA is a matrix of all of a layer's routed experts."""
    return target.endswith((GATE_UP, DOWN))


def can_adapt(weight: Weight) -> bool:
    """Tell whether a weight is a matrix that both engines can give an adapter."""
    parallel = weight.is_matrix and weight.split != "none"
    return weight.whole_linear or (parallel and not weight.vllm.endswith(ABSORBED))


@dataclass(frozen=True)
class LoraConfig:
    """Describes adapters that add alpha / rank * B A to some of a model's matrices.

    Each routed expert has adapters of its own. Its gate and up projections always share one A,
    since they are one matrix to transformers and PEFT.
    """

    rank: int
    alpha: float
    targets: frozenset[str]  # whole names of Hugging Face modules, and of stacked experts
    fused: bool = False  # the modules of a fused matrix share one A, as in Megatron's `lora`
    # The experts' gate and up have twice the rank and alpha, as when PEFT has joined two adapters.
    doubled: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @cached_property
    def adapts_experts(self) -> bool:
        return any(map(is_stacked, self.targets))

    def rank_of(self, weight: Weight) -> int:
        """Return the rank of a weight's adapters."""
        if self.doubled and weight.num_experts and stacked_name(weight).endswith(GATE_UP):
            return 2 * self.rank
        return self.rank

    def names_of_a(self, weight: Weight) -> dict[str, str]:
        """Map each of a weight's adapted modules to the name of the tensor that is its A."""
        if weight.num_experts:
            experts = modules_by_expert(weight) if stacked_name(weight) in self.targets else []
            return {module: f"{own[0]}{A}.weight" for own in experts for module in own}
        adapted = [module for module in modules_of(weight) if module in self.targets]
        return {module: f"{adapted[0] if self.fused else module}{A}.weight" for module in adapted}

    def adapters(self, weight: Weight) -> Iterator[Weight]:
        """Yield a weight's A and B, if it has them.

        A stacks those of the weight's modules. B has all of the weight's rows, and those of a
        module that is not adapted stay zero.
        """
        if not (can_adapt(weight) and (names := self.names_of_a(weight))):
            return
        megatron, vllm = (name.removesuffix(".weight") for name in (weight.megatron, weight.vllm))
        shapes = dict(zip(modules_of(weight), weight.parts.values(), strict=True))
        rank = self.rank_of(weight)
        of_a: dict[str, Shape] = {name: (rank, shapes[m][1]) for m, name in names.items()}
        of_b: dict[str, Shape] = {f"{m}{B}.weight": (s[0], rank) for m, s in shapes.items()}
        by_columns = weight.split == "columns"
        if count := weight.num_experts:
            # Training splits both, as Megatron cannot keep copies equal across expert TP ranks.
            megatron += EXPERT_ADAPTER
            yield Weight(
                megatron + A, vllm + A, "columns", of_a, count, whole_in_vllm=not by_columns
            )
            yield Weight(megatron + B, vllm + B, "rows", of_b, count, whole_in_vllm=by_columns)
            return
        yield Weight(megatron + A, vllm + A, "columns" if by_columns else "none", of_a)
        split = "none" if by_columns else weight.split
        yield weight._replace(megatron=megatron + B, vllm=vllm + B, split=split, parts=of_b)

    def row_mask(self, a: ParamShard, b: ParamShard) -> list[list[bool]]:
        """Say for each row of a rank's B which of the matrices that are stacked in A it follows."""
        stacked, rows = [piece.region.name for piece in a.pieces], []
        for region, _ in b.pieces:
            module = region.name.removesuffix(f"{B}.weight")
            own = [self.fused or name == f"{module}{A}.weight" for name in stacked]
            rows += [[follows and module in self.targets for follows in own]] * region.rows
        return rows
