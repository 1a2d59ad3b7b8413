"""Ask NVIDIA's management library, NVML, about this machine's GPUs.

NVML needs neither torch nor a CUDA context. It lists every GPU in the order of the PCI bus, and
ignores CUDA_VISIBLE_DEVICES, so that variable is applied here.
"""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import combinations
from typing import Any, NamedTuple

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # of the package pynvml, if that is installed
    import pynvml


class Gpu(NamedTuple):
    """Describes a GPU, or a MIG instance of one, as NVML reports it."""

    uuid: str
    name: str
    memory: int | None  # in bytes; a GPU that shares the host's memory reports none
    capability: tuple[int, int]
    nvlinks: int  # the number of its NVLinks that are up
    nvlink_peers: frozenset[str]  # the UUIDs of the GPUs that those reach


class Visible(NamedTuple):
    """Lists the GPUs that CUDA shows this process, in CUDA's order."""

    gpus: list[Gpu]
    order_is_guessed: bool = False


class NvmlError(Exception):
    """The machine has NVIDIA's driver, but NVML cannot answer."""


def gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


@contextmanager
def _started() -> Iterator[bool]:
    """Start NVML for the block, and yield whether this process can have GPUs at all."""
    if gpus_are_hidden():
        yield False
        return
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        yield False
        return
    except pynvml.NVMLError as error:
        raise NvmlError(str(error)) from error
    try:
        yield True
    except pynvml.NVMLError as error:
        raise NvmlError(str(error)) from error
    finally:
        pynvml.nvmlShutdown()


def driver_version() -> str | None:
    """Return the NVIDIA driver's version, or None if this process has no GPUs."""
    with _started() as has_driver:
        if has_driver and pynvml.nvmlDeviceGetCount():
            return pynvml.nvmlSystemGetDriverVersion()
    return None


def visible_gpus() -> Visible:
    """Return the GPUs that CUDA would show this process, without starting CUDA.

    Unless CUDA_DEVICE_ORDER is PCI_BUS_ID, CUDA numbers unlike GPUs from the fastest down, by a
    rule of its own. The size of their memory stands in for that rule.
    """
    with _started() as has_driver:
        if not has_driver:
            return Visible([])
        handles = _handles()
        gpus = [_describe(handle, handles) for handle in handles]
        unlike = len({gpu.name for gpu in gpus}) > 1
        reordered = unlike and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        if reordered:
            gpus.sort(key=lambda gpu: gpu.memory or 0, reverse=True)
        if "CUDA_VISIBLE_DEVICES" not in os.environ:
            return Visible(gpus, reordered)
        entries = [entry.strip() for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        chosen = []
        for entry in entries:
            gpu = _named_by(entry, gpus)
            if gpu is None:  # CUDA also ignores all from the first entry that names no GPU.
                break
            chosen.append(gpu)
        return Visible(chosen, reordered and entries[0].isdecimal())


def nvlink_peers(uuid: str) -> frozenset[str]:
    """Return the UUIDs of the GPUs that NVLink joins to this one, or none if NVML cannot tell."""
    with suppress(NvmlError), _started() as has_driver:
        if has_driver:
            return _nvlink_peers(pynvml.nvmlDeviceGetHandleByUUID(uuid), _handles())
    return frozenset()


def all_on_nvlink(gpus: Sequence[Gpu]) -> bool:
    """Return whether NVLink joins each pair of these GPUs. A single one needs a link that is up."""
    if len(gpus) == 1:
        return gpus[0].nvlinks > 0
    return all(second.uuid in first.nvlink_peers for first, second in combinations(gpus, 2))


def _handles() -> list[Any]:
    handles = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        # CUDA does not count a GPU that this process may not open, either.
        with suppress(pynvml.NVMLError_NoPermission):
            handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    return handles


def _named_by(entry: str, gpus: list[Gpu]) -> Gpu | None:
    """Find the GPU that an index, the start of a UUID or a MIG instance's UUID stands for."""
    if entry.isdecimal():
        return gpus[int(entry)] if int(entry) < len(gpus) else None
    if entry.startswith("GPU-"):
        return next((gpu for gpu in gpus if gpu.uuid.startswith(entry)), None)
    if entry.startswith("MIG-"):
        instance = pynvml.nvmlDeviceGetHandleByUUID(entry)
        parent = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)
        return _describe_instance(instance, parent)
    return None


def _describe(handle: Any, handles: list[Any]) -> Gpu:
    """Describe a GPU. Of one that MIG has divided, CUDA shows only the first instance."""
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    if instance := _first_instance(handle):
        return _describe_instance(instance, handle)._replace(uuid=uuid)
    return Gpu(
        uuid=uuid,
        name=pynvml.nvmlDeviceGetName(handle),
        memory=_memory(handle),
        capability=pynvml.nvmlDeviceGetCudaComputeCapability(handle),
        nvlinks=_count_nvlinks(handle),
        nvlink_peers=_nvlink_peers(handle, handles),
    )


def _describe_instance(instance: Any, parent: Any) -> Gpu:
    return Gpu(
        uuid=pynvml.nvmlDeviceGetUUID(instance),
        name=pynvml.nvmlDeviceGetName(parent),
        memory=_memory(instance),
        capability=pynvml.nvmlDeviceGetCudaComputeCapability(parent),
        nvlinks=0,
        nvlink_peers=frozenset(),
    )


def _first_instance(handle: Any) -> Any:
    """Return the handle of a GPU's first MIG instance, or None if it has none."""
    with suppress(pynvml.NVMLError):  # Most GPUs do not know of MIG.
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(pynvml.NVMLError_NotFound):
                return pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
    return None


def _memory(handle: Any) -> int | None:
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError:
        return None


def _count_nvlinks(handle: Any) -> int:
    count = 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with suppress(pynvml.NVMLError):  # The GPU has fewer links, or none.
            count += pynvml.nvmlDeviceGetNvLinkState(handle, link)
    return count


def _nvlink_peers(handle: Any, handles: list[Any]) -> frozenset[str]:
    peers = set()
    for other in handles:
        with suppress(pynvml.NVMLError):
            status = pynvml.nvmlDeviceGetP2PStatus(handle, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
            if status == pynvml.NVML_P2P_STATUS_OK:
                peers.add(pynvml.nvmlDeviceGetUUID(other))
    return frozenset(peers - {pynvml.nvmlDeviceGetUUID(handle)})
