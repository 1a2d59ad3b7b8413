"""Keeping a forward pass's activations in host memory until its backward pass."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hybrid3d.models.role import OFFLOAD_WINDOW

SMALLEST = 2**12  # bytes; smaller tensors stay where they are
WINDOWS = {"cuda": OFFLOAD_WINDOW, "cpu": 0}  # on a CPU nothing overlaps


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else None


class _Saved:
    """One storage, which several saved tensors may be views of."""

    def __init__(self, storage: torch.UntypedStorage, device: torch.device) -> None:
        self.device, self.users = device, 0
        self.bytes: Tensor | None = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
        self.host = torch.empty(len(self.bytes), dtype=torch.uint8, pin_memory=self.bytes.is_cuda)
        self._copy(self.bytes, self.host)

    def _copy(self, source: Tensor, target: Tensor) -> None:
        if stream := _side_stream(self.device):
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self._copied = stream and stream.record_event()

    def wait(self) -> None:
        if self._copied:
            self._copied.wait()

    def drop(self) -> None:
        self.wait()  # whatever gets this memory next runs after the copy
        self.bytes = None

    def fetch(self) -> Tensor:
        if self.bytes is None:
            self.bytes = torch.empty_like(self.host, device=self.device)
            self._copy(self.host, self.bytes)
        return self.bytes

    def __del__(self) -> None:
        self.drop()


class _Pass:
    """Storages leave in the order of the forward pass, and return in reverse, a window ahead."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._window = device, WINDOWS[device.type]
        self._saved: list[_Saved] = []
        self._leaving: deque[int] = deque()  # those that are still on the device, too

    def pack(self, tensor: Tensor) -> Any:
        storage = tensor.untyped_storage()
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if is_weight or storage.nbytes() < SMALLEST or tensor.device != self._device:
            return tensor.detach()
        same = (i for i in self._leaving if self._saved[i].fetch().data_ptr() == storage.data_ptr())
        if (index := next(same, None)) is None:
            index = len(self._saved)
            self._saved.append(_Saved(storage, self._device))
            self._leaving.append(index)
        self._saved[index].users += 1
        self.drop_down_to(self._window)
        return index, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

    def drop_down_to(self, most_bytes: int) -> None:
        while sum(len(self._saved[i].host) for i in self._leaving) > most_bytes:
            self._saved[self._leaving.popleft()].drop()

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        index, dtype, *view = packed
        saved = self._saved[index]
        storage, ahead = saved.fetch().untyped_storage(), 0
        for earlier in reversed(self._saved[:index]):
            if earlier.users and (ahead := ahead + len(earlier.fetch())) > self._window:
                break
        saved.wait()
        saved.users -= 1
        if saved.users <= 0:
            saved.drop()
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, *view)


@contextmanager
def offloaded_activations(device: torch.device, backward_is_next: bool) -> Iterator[None]:
    """Only if `backward_is_next` do the last ones stay; in a pipeline they would add up."""
    one = _Pass(device)
    with torch.autograd.graph.saved_tensors_hooks(one.pack, one.unpack):
        yield
    if not backward_is_next:
        one.drop_down_to(0)
