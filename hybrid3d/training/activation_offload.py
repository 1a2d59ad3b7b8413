"""Keeping a forward pass's activations in host memory until its backward pass."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hybrid3d.job.role import OFFLOAD_WINDOW

SMALLEST = 2**12  # bytes; smaller tensors stay where they are
CHUNK_BYTES = 2**26  # of host memory
WINDOWS = {"cuda": OFFLOAD_WINDOW, "cpu": 0}  # on a CPU nothing overlaps


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else None


class _HostMemory:
    """One pass's. Its chunks serve the next at once, as all copies are in order on one stream.

    torch's pinned allocator rounds each size up to a power of two, and reuses a block only when its
    copy has ended, so it needs about three times the bytes.
    """

    spare: ClassVar[list[Tensor]] = []

    def __init__(self, pinned: bool) -> None:
        self._pinned, self._chunks = pinned, list[Tensor]()
        self._unused = torch.empty(0)

    def take(self, size: int) -> Iterator[Tensor]:
        while size:
            if not len(self._unused):
                self._unused = self._chunk()
                self._chunks.append(self._unused)
            piece, self._unused = self._unused[:size], self._unused[size:]
            size -= len(piece)
            yield piece

    def _chunk(self) -> Tensor:
        if self.spare:
            return self.spare.pop()
        return torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=self._pinned)

    def __del__(self) -> None:
        self.spare.extend(self._chunks)


class _Saved:
    """One storage, which several saved tensors may be views of."""

    def __init__(self, storage: torch.UntypedStorage, host: _HostMemory) -> None:
        self.device, self.size, self.users = storage.device, storage.nbytes(), 0
        self.bytes: Tensor | None = self._new_bytes(0).set_(storage)
        self._host = list(host.take(self.size))
        self._copy(self._in_pieces(self.bytes), self._host)

    def _new_bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _in_pieces(self, whole: Tensor) -> Sequence[Tensor]:
        return whole.split([len(piece) for piece in self._host])

    def _copy(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        if stream := _side_stream(self.device):
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for source, target in zip(sources, targets, strict=True):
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
            self.bytes = self._new_bytes(self.size)
            self._copy(self._host, self._in_pieces(self.bytes))
        return self.bytes

    def __del__(self) -> None:
        self.drop()


class _Pass:
    """Storages leave in the order of the forward pass, and return in reverse, a window ahead."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._window = device, WINDOWS[device.type]
        self._host = _HostMemory(pinned=device.type == "cuda")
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
            self._saved.append(_Saved(storage, self._host))
            self._leaving.append(index)
        self._saved[index].users += 1
        self.drop_down_to(self._window)
        return index, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

    def drop_down_to(self, most_bytes: int) -> None:
        while sum(self._saved[i].size for i in self._leaving) > most_bytes:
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
