"""Keep a forward pass's activations in host memory until its backward pass needs them."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hybrid3d.job.role import OFFLOAD_WINDOW

MIN_OFFLOAD_BYTES = 2**12  # Smaller tensors stay on the device.
CHUNK_BYTES = 2**26  # Host memory is allocated in chunks of this size.
# This many bytes may be in flight in either direction. On a CPU, copies overlap with nothing.
WINDOWS = {"cuda": OFFLOAD_WINDOW, "cpu": 0}


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else None


class _HostMemory:
    """Hands out the host memory for one forward pass, from chunks that all passes reuse.

    The next pass can reuse a chunk immediately, because all copies run in order on one stream.
    torch's pinned allocator would need about three times the bytes: it rounds each size up to a
    power of two, and reuses a block only when its copy has ended.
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
    """An offloaded storage. Several saved tensors may be views of it."""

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

    def wait_for_copy(self) -> None:
        if self._copied:
            self._copied.wait()

    def free_on_device(self) -> None:
        self.wait_for_copy()  # The next user of this memory must run after the copy.
        self.bytes = None

    def fetch(self) -> Tensor:
        if self.bytes is None:
            self.bytes = self._new_bytes(self.size)
            self._copy(self._host, self._in_pieces(self.bytes))
        return self.bytes

    def __del__(self) -> None:
        self.free_on_device()


class _Pass:
    """Offloads storages in forward order, and prefetches them in reverse order for backward."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._window = device, WINDOWS[device.type]
        self._host = _HostMemory(pinned=device.type == "cuda")
        self._saved: list[_Saved] = []
        self._on_device: deque[int] = deque()  # These storages are still on the device as well.

    def pack(self, tensor: Tensor) -> Any:
        storage = tensor.untyped_storage()
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if is_weight or storage.nbytes() < MIN_OFFLOAD_BYTES or tensor.device != self._device:
            return tensor.detach()
        same = (
            i for i in self._on_device if self._saved[i].fetch().data_ptr() == storage.data_ptr()
        )
        if (index := next(same, None)) is None:
            index = len(self._saved)
            self._saved.append(_Saved(storage, self._host))
            self._on_device.append(index)
        self._saved[index].users += 1
        self.free_down_to(self._window)
        return index, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

    def free_down_to(self, max_bytes: int) -> None:
        while sum(self._saved[i].size for i in self._on_device) > max_bytes:
            self._saved[self._on_device.popleft()].free_on_device()

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        index, dtype, *view = packed
        saved = self._saved[index]
        storage, ahead = saved.fetch().untyped_storage(), 0
        for earlier in reversed(self._saved[:index]):
            if earlier.users and (ahead := ahead + len(earlier.fetch())) > self._window:
                break
        saved.wait_for_copy()
        saved.users -= 1
        if saved.users <= 0:
            saved.free_on_device()
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, *view)


@contextmanager
def offloaded_activations(device: torch.device, backward_is_next: bool) -> Iterator[None]:
    """Offload the tensors that autograd saves inside this context to host memory.

    If `backward_is_next`, the last `OFFLOAD_WINDOW` bytes of them also stay on the GPU. Otherwise
    none do, since they would add up over the micro-batches that wait in a pipeline.
    """
    hooks = _Pass(device)
    with torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack):
        yield
    if not backward_is_next:
        hooks.free_down_to(0)
