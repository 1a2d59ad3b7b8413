"""Offload tensors to host memory, so that their GPU memory can be used for something else."""

import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor


class Pinned:
    """Holds tensors of zeros in one block of host memory, which is pinned if there is a GPU."""

    def __init__(self, like: Sequence[Tensor], device: torch.device) -> None:
        starts = list(accumulate((-(-t.nbytes // 64) * 64 for t in like), initial=0))
        pages = mmap.mmap(-1, max(1, starts[-1]), mmap.MAP_PRIVATE)  # Pinning needs whole pages.
        host = torch.frombuffer(pages, dtype=torch.uint8)
        if device.type == "cuda" and like:  # torch's pinned allocator rounds up to a power of two.
            cudart = torch.cuda.cudart()
            torch.cuda.check_error(cudart.cudaHostRegister(host.data_ptr(), host.nbytes, 0))
            weakref.finalize(
                self, lambda: cudart.cudaHostUnregister(host.data_ptr())
            ).atexit = False
        self.tensors = [
            host[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for tensor, start in zip(like, starts, strict=False)
        ]


class Offload:
    """Keeps tensors in host memory, except inside `on_device`. Each must own its whole storage.

    The host memory is allocated and pinned once, and copies run on a side stream.
    """

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._tensors = [tensor.detach() for tensor in tensors]
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and tensors else None
        self._pinned = Pinned(tensors, device)
        self.host = self._pinned.tensors
        self._to_host(changed=True)

    @contextmanager
    def on_device(self, changed: bool) -> Iterator[None]:
        """Start copying the tensors to the device. Call `wait` before using them.

        On exit their device memory is freed, after a copy back to the host if `changed` is set.
        """
        for tensor in self._tensors:
            tensor.untyped_storage().resize_(tensor.nbytes)
        self._copy(self.host, self._tensors)
        try:
            yield
        finally:
            self._to_host(changed)

    def wait(self) -> None:
        """Make the current stream wait for the copies that have been started."""
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _to_host(self, changed: bool) -> None:
        if changed:
            self._copy(self._tensors, self.host)
        self.wait()  # The next user of this memory must run after the copies.
        for tensor in self._tensors:
            tensor.untyped_storage().resize_(0)

    def _copy(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)
