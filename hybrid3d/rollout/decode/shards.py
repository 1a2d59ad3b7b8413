"""Gives the decode step this rank's weights and LoRA adapters, as linear layers."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from hybrid3d.kernels.decode import step as kernels
from hybrid3d.kernels.decode.linear import uses_decode_kernels
from hybrid3d.kernels.decode.low_rank import LowRank, adapted_linear
from hybrid3d.models.spec import Family


class TPGroup(Protocol):
    world_size: int
    rank_in_group: int

    def all_reduce(self, tensor: Tensor) -> Tensor: ...


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapter: LowRank | None

    def partial_sums(self, x: Tensor) -> Tensor:
        """Return [splits, rows, outputs], which add up to the layer's output."""
        if not uses_decode_kernels(x, self.adapter):
            return kernels.split_linear_torch(x, *self)
        return kernels.split_linear(x, *self)

    def partial_sums_beside(self, narrow: "Linear", x: Tensor) -> tuple[Tensor, Tensor]:
        """Return this layer's partial sums and a narrow layer's, from one kernel if possible."""
        is_plain = not (self.adapter or narrow.adapter) and narrow.bias is None
        if is_plain and uses_decode_kernels(x, None):
            return kernels.split_linears(x, self.weight, self.bias, narrow.weight)
        return self.partial_sums(x), narrow.partial_sums(x)

    def row_parallel(self, x: Tensor, tp: TPGroup) -> Tensor:
        """Return the partial sums of a layer whose inputs are split over the TP ranks."""
        if tp.world_size == 1:
            return self.partial_sums(x)
        bias = self.bias if tp.rank_in_group == 0 else None
        return tp.all_reduce(adapted_linear(x, self.weight, bias, self.adapter))[None]


class Shards:
    """Finds tensors by the names that most families give them, and notes which adapters are used.

    `weights` and `adapters` have vLLM's names, of the parameters and of the layers.
    """

    def __init__(
        self,
        family: Family,
        weights: Mapping[str, Tensor],
        adapters: Mapping[str, LowRank],
        tp: TPGroup,
    ) -> None:
        self._family = family
        self._weights = weights
        self.unused_adapters = dict(adapters)
        self.tp = tp

    def tensor(self, name: str) -> Tensor:
        tensor = self._weights[self._family.vllm_name(name)]
        if not tensor.is_contiguous():
            raise RuntimeError(f"the decode step's kernels need {name} to be contiguous")
        return tensor

    def optional(self, name: str) -> Tensor | None:
        return self.tensor(name) if self._family.vllm_name(name) in self._weights else None

    def linear(self, path: str) -> Linear:
        adapter = self.unused_adapters.pop(self._family.vllm_name(path), None)
        return Linear(self.tensor(f"{path}.weight"), self.optional(f"{path}.bias"), adapter)

    def leave_to_vllm(self, path: str) -> None:
        """Note that vLLM runs the module at `path`, and so applies the adapters inside it."""
        prefix = self._family.vllm_name(f"{path}.")
        for name in [name for name in self.unused_adapters if name.startswith(prefix)]:
            del self.unused_adapters[name]
