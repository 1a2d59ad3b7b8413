"""Describes a parameter by its names in Megatron, vLLM and Hugging Face, and by its TP split."""

from collections.abc import Mapping
from math import prod
from typing import Literal, NamedTuple

# How tensor parallelism splits a weight. "rows" is Megatron's column-parallel linear, which splits
# the output features, and "columns" its row-parallel one. "heads" is for a fused QKV projection,
# and "vocabulary" splits the rows after padding them.
TPSplit = Literal["none", "rows", "columns", "heads", "vocabulary"]
Shape = tuple[int, ...]


class Weight(NamedTuple):
    """Describes one unsharded parameter of Megatron and vLLM, which may fuse several tensors."""

    megatron: str
    vllm: str
    split: TPSplit
    parts: dict[str, Shape]  # the Hugging Face tensors that it fuses, in order
    num_experts: int = 0  # if it stacks experts; `parts` then lists them one expert after another
    num_key_value_heads: int = 0  # if it is split by heads
    # The row counts into which the first tensor divides, if TP splits each such section apart.
    sections: tuple[int, ...] = ()
    whole_linear: bool = False  # of a plain linear layer of the vision tower
    whole_in_vllm: bool = False  # Only training splits it by TP.

    @property
    def size(self) -> int:
        return sum(map(prod, self.parts.values()))

    @property
    def is_matrix(self) -> bool:
        return all(len(shape) == 2 for shape in self.parts.values())


class ModulePath(NamedTuple):
    """Holds a module's dotted name in Megatron, and its name in transformers and vLLM."""

    megatron: str
    hf: str

    def child(self, megatron: str, hf: str | None = None) -> "ModulePath":
        """Return the path of a submodule, whose Hugging Face name defaults to Megatron's."""
        return ModulePath(f"{self.megatron}.{megatron}", f"{self.hf}.{hf or megatron}")

    def weight(self, megatron: str, hf: str, split: TPSplit, *shape: int) -> Weight:
        """Describe the weight of a submodule that is a single tensor in Hugging Face's files."""
        return self.fused_weight(megatron, hf, split, {hf: shape})

    def fused_weight(
        self,
        megatron: str,
        vllm: str,
        split: TPSplit,
        parts: Mapping[str, Shape],
        tensor: str = "weight",
    ) -> Weight:
        """Describe a submodule's weight or bias, which stacks those of Hugging Face modules."""
        module = self.child(megatron, vllm)
        named = {f"{self.hf}.{name}.{tensor}": shape for name, shape in parts.items()}
        return Weight(f"{module.megatron}.{tensor}", f"{module.hf}.{tensor}", split, named)

    def bias(self, megatron: str, hf: str, size: int) -> Weight:
        """Describe the bias of a submodule that every TP rank holds whole."""
        return self.fused_weight(megatron, hf, "none", {hf: (size,)}, "bias")

    def parameter(self, megatron: str, hf: str, split: TPSplit, *shape: int) -> Weight:
        """Describe a parameter by its whole name within this module."""
        own = self.child(megatron, hf)
        return Weight(own.megatron, own.hf, split, {own.hf: shape})
