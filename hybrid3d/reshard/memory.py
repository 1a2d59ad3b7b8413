"""Manages vLLM's memory: the trainer's parameter buffers, and one block that both use in turn."""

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
# The size is unusual, so that the allocator's best fit for it is the end of the block's segment.
ANCHOR_BYTES = 2 * MIB - 37 * 512


def address_ranges(buffers: Sequence[Tensor]) -> list[range]:
    """Lay flat buffers end to end in one address space, and return each one's range."""
    ranges, start = [], 0
    for buffer in buffers:
        ranges.append(range(start, start + buffer.numel()))
        start = after(ranges[-1])
    return ranges


class AddressSpace:
    """Turns addresses, as `address_ranges` assigns them, into views of the buffers."""

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self._buffers = buffers
        self._starts = [span.start for span in address_ranges(buffers)]

    def tensor(self, address: int, shape: Sequence[int]) -> Tensor:
        index = bisect_right(self._starts, address) - 1
        return (
            self._buffers[index].narrow(0, address - self._starts[index], prod(shape)).view(shape)
        )

    def view(self, view: StridedView) -> Tensor:
        extent = (view.rows - 1) * view.pitch + view.columns
        flat = self.tensor(view.offset, [extent])
        return flat.as_strided((view.rows, view.columns), (view.pitch, 1))


class _Alias:
    """Exposes GPU memory to torch without owning it."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


class LentBlock:
    """A block of memory that vLLM uses through `memory`, and training reuses between rollouts.

    On a GPU the block belongs to torch's caching allocator. `lend` drops the tensor that owns it,
    so the allocator splits it for gradients and activations. `reclaim` allocates the same size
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
        segment = (max(size, 32 * MIB) // (2 * MIB) + 2) * 2 * MIB  # Segments come in 2 MiB steps.
        size = segment - ANCHOR_BYTES
        torch.cuda.empty_cache()
        # A small anchor tensor stays in the segment, so that not even empty_cache() unmaps it.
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
        """Free the block for good, including the small tensor that keeps its segment mapped."""
        self._owner = self._anchor = None

    def reclaim(self) -> bool:
        """Take the block back from the allocator, and return whether it has its old address.

        If it does not, `memory` must never be touched again.
        """
        if self._owner is None and not self._try_to_own():
            gc.collect()  # A reference cycle may still hold an activation.
            torch.cuda.synchronize()
            # Release the other segments that the allocator might offer. The anchor keeps ours.
            torch.cuda.empty_cache()
            self._try_to_own()
        return self._owner is not None

    def _try_to_own(self) -> bool:
        with suppress(torch.OutOfMemoryError):
            offered = self._allocate(len(self.memory))
            if offered.data_ptr() == self.memory.data_ptr():
                self._owner = offered
        return self._owner is not None
