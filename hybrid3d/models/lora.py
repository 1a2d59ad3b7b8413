"""Describes LoRA adapters as weights beside the matrices that they adapt."""

from collections.abc import Iterator
from dataclasses import dataclass

from hybrid3d.models.pieces import ParamShard
from hybrid3d.models.weights import Shape, Weight

A, B = ".lora_A", ".lora_B"  # end the names of adapters in Megatron and in vLLM
ABSORBED = ".kv_b_proj.weight"  # vLLM's decode step multiplies by it without calling its layer.


def is_adapter(name: str) -> bool:
    """Tell whether a parameter of Megatron's or vLLM's is an adapter."""
    return name.endswith((A, B))


def modules_of(weight: Weight) -> list[str]:
    """List the Hugging Face modules whose matrices a weight fuses."""
    return [name.removesuffix(".weight") for name in weight.parts]


def can_adapt(weight: Weight) -> bool:
    """Tell whether a weight belongs to a linear layer that both engines can give an adapter."""
    parallel = weight.is_matrix and weight.split != "none" and not weight.num_experts
    return weight.whole_linear or (parallel and not weight.vllm.endswith(ABSORBED))


@dataclass(frozen=True)
class LoraConfig:
    """Describes adapters that add alpha / rank * B A to some of a model's matrices."""

    rank: int
    alpha: float
    targets: frozenset[str]  # whole names of Hugging Face modules
    fused: bool = False  # the modules of a fused matrix share one A, as in Megatron's `lora`

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def names_of_a(self, weight: Weight) -> dict[str, str]:
        """Map each of a weight's adapted modules to the name of the tensor that is its A."""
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
        of_a: dict[str, Shape] = {name: (self.rank, shapes[m][1]) for m, name in names.items()}
        of_b: dict[str, Shape] = {f"{m}{B}.weight": (s[0], self.rank) for m, s in shapes.items()}
        by_columns = weight.split == "columns"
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
