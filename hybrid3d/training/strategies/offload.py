"""Offload tensors to host memory, so that their GPU memory can be used for something else."""

import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

# This many modules are copied while the host prepares a pass. Its inputs would queue behind more.
EARLY_MODULES = 4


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
        self._allocate()
        self._copy(self.host, self._tensors)
        try:
            yield
        finally:
            self._to_host(changed)

    @contextmanager
    def arriving_for(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Copy frozen parameters to the device while a forward pass runs, and free them on exit.

        Each module waits only for its own. All other tensors must be used after the last module.
        """
        self._allocate()
        left = {t.data_ptr(): (h, t) for h, t in zip(self.host, self._tensors, strict=True)}
        groups = [[left.pop(p.data_ptr()) for p in module.parameters()] for module in modules]
        groups[-1] += left.values()
        copied: list[torch.cuda.Event | None] = []

        def start(count: int) -> None:
            for group in groups[len(copied) : count]:
                self._copy([host for host, _ in group], [tensor for _, tensor in group])
                copied.append(self._stream.record_event() if self._stream else None)

        def wait_for(index: int, *_: object) -> None:
            start(len(groups))
            if event := copied[index]:
                event.wait()

        with ExitStack() as stack:
            stack.callback(self._to_host, changed=False)
            start(EARLY_MODULES)
            for index, module in enumerate(modules):
                stack.enter_context(module.register_forward_pre_hook(partial(wait_for, index)))
            yield

    def _allocate(self) -> None:
        for tensor in self._tensors:
            tensor.untyped_storage().resize_(tensor.nbytes)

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
