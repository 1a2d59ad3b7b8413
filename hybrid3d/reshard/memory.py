"""A rank's memory for generation: the trainer's kept buffers, and one lent block."""

import gc
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from math import prod

import torch
from torch import Tensor

from hybrid3d.models.pieces import StridedView
from hybrid3d.reshard.placement import after, align

MIB = 2**20
# An unusual size, so that the allocator's best fit for it is the end of the block's own segment.
ANCHOR_BYTES = 2 * MIB - 37 * 512


def address_ranges(buffers: Sequence[Tensor]) -> list[range]:
    """Flat buffers, laid end to end in one address space."""
    ranges, start = [], 0
    for buffer in buffers:
        ranges.append(range(start, start + buffer.numel()))
        start = after(ranges[-1])
    return ranges


class AddressSpace:
    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self._buffers = buffers
        self._starts = [span.start for span in address_ranges(buffers)]

    def tensor(self, address: int, shape: Sequence[int]) -> Tensor:
        index = bisect_right(self._starts, address) - 1
        return (
            self._buffers[index].narrow(0, address - self._starts[index], prod(shape)).view(shape)
        )

    def view(self, window: StridedView) -> Tensor:
        extent = (window.rows - 1) * window.pitch + window.columns
        flat = self.tensor(window.offset, [extent])
        return flat.as_strided((window.rows, window.columns), (window.pitch, 1))


class _Alias:
    """Shows torch some GPU memory without owning it."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


class LentBlock:
    """Bytes that generation uses through `memory`, and that training may have in between.

    On a GPU the block belongs to torch's caching allocator. Lending drops the tensor that owns it,
    so the allocator splits it for gradients and activations; reclaiming allocates the same size
    again, which gives the same address once those are gone. Nothing is unmapped, so CUDA graphs
    that point into the block stay valid. On a CPU the block is simply kept.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        self._owner: Tensor | None
        self._anchor: Tensor | None = None
        if device.type != "cuda":
            self.memory = self._owner = self._allocate(align(size))
            return
        segment = (max(size, 32 * MIB) // (2 * MIB) + 2) * 2 * MIB  # as the allocator rounds it
        size = segment - ANCHOR_BYTES
        torch.cuda.empty_cache()
        # A small anchor shares the segment for good, so that not even empty_cache() unmaps it.
        self._allocate(segment)
        self._owner = self._allocate(size)
        self._anchor = self._allocate(ANCHOR_BYTES)
        self.memory = torch.as_tensor(_Alias(self._owner.data_ptr(), size), device=device)

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def lend(self) -> None:
        if self._device.type == "cuda":
            self._owner = None

    def release(self) -> None:
        """Give the block up for good."""
        self._owner = self._anchor = None

    def reclaim(self) -> bool:
        """Own the block again. If this fails, `memory` must never be touched again."""
        if self._owner is None and not self._try_to_own():
            gc.collect()  # a reference cycle may hold on to an activation
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # blocks that were offered in its place; the anchor keeps ours
            self._try_to_own()
        return self._owner is not None

    def _try_to_own(self) -> bool:
        with suppress(torch.OutOfMemoryError):
            offered = self._allocate(len(self.memory))
            if offered.data_ptr() == self.memory.data_ptr():
                self._owner = offered
        return self._owner is not None
