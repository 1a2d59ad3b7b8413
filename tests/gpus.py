"""A stand-in for the machine's libnvidia-ml, under the real nvidia-ml-py."""

import ctypes
from dataclasses import dataclass

from hybrid3d.parallel_state.nvml import pynvml

OK = pynvml.NVML_SUCCESS
NOT_SUPPORTED = pynvml.NVML_ERROR_NOT_SUPPORTED
NOT_FOUND = pynvml.NVML_ERROR_NOT_FOUND


@dataclass(frozen=True)
class Gpu:
    name: str
    mib: int | None
    capability: tuple[int, int]
    fabric: str = ""  # NVLink joins the GPUs that have the same one.
    instances: tuple[int, ...] = ()  # the MiB of each MIG instance


H100 = Gpu("NVIDIA H100 80GB HBM3", 81559, (9, 0), "switch")
H100_PCIE = Gpu("NVIDIA H100 PCIe", 81559, (9, 0))
A100 = Gpu("NVIDIA A100-SXM4-80GB", 81920, (8, 0), "switch")
L40S = Gpu("NVIDIA L40S", 46068, (8, 9))
DISPLAY = Gpu("NVIDIA T400 4GB", 4096, (7, 5))


def uuid(index):
    return f"GPU-{index}abc-def"


class Library:
    """Has NVML's C functions. A handle is 100 * (1 + GPU), plus 1 + instance under MIG."""

    def __init__(self, gpus, driver, status):
        self.gpus = gpus
        self.driver = driver
        self.status = status
        self.uuids = {}
        for index, gpu in enumerate(gpus):
            number = 100 * (1 + index)
            self.uuids[number] = uuid(index)
            for instance in range(len(gpu.instances)):
                self.uuids[number + 1 + instance] = f"MIG-{index}-{instance}"

    def _number(self, handle):
        return ctypes.cast(handle, ctypes.c_void_p).value

    def _gpu(self, handle):
        return self.gpus[self._number(handle) // 100 - 1]

    def _hand_out(self, number, out):
        if number not in self.uuids:
            return NOT_FOUND
        ctypes.cast(out, ctypes.POINTER(ctypes.c_void_p))[0] = number
        return OK

    def _write(self, out, value):
        if isinstance(value, str):
            out.value = value.encode()
        else:
            out._obj.value = value
        return OK

    def nvmlInitWithFlags(self, flags):
        return self.status

    def nvmlShutdown(self):
        return OK

    def nvmlSystemGetDriverVersion(self, out, size):
        return self._write(out, self.driver)

    def nvmlDeviceGetCount_v2(self, out):
        return self._write(out, len(self.gpus))

    def nvmlDeviceGetHandleByIndex_v2(self, index, out):
        return self._hand_out(100 * (1 + index.value), out)

    def nvmlDeviceGetHandleByUUID(self, wanted, out):
        numbers = {text.encode(): number for number, text in self.uuids.items()}
        return self._hand_out(numbers.get(wanted.value), out)

    def nvmlDeviceGetUUID(self, handle, out, size):
        return self._write(out, self.uuids[self._number(handle)])

    def nvmlDeviceGetName(self, handle, out, size):
        return self._write(out, self._gpu(handle).name)

    def nvmlDeviceGetMemoryInfo(self, handle, out):
        gpu = self._gpu(handle)
        mib = (gpu.mib, *gpu.instances)[self._number(handle) % 100]
        if mib is None:
            return NOT_SUPPORTED
        out._obj.total = mib * 2**20
        return OK

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major._obj.value, minor._obj.value = self._gpu(handle).capability
        return OK

    def nvmlDeviceGetNvLinkState(self, handle, link, out):
        if self._gpu(handle).fabric and link < 12:
            return self._write(out, 1)
        return NOT_SUPPORTED

    def nvmlDeviceGetP2PStatus(self, first, second, kind, out):
        fabric = self._gpu(first).fabric
        joined = fabric and fabric == self._gpu(second).fabric
        if joined or kind != pynvml.NVML_P2P_CAPS_INDEX_NVLINK:  # PCIe has peer access too.
            return self._write(out, pynvml.NVML_P2P_STATUS_OK)
        return self._write(out, pynvml.NVML_P2P_STATUS_NOT_SUPPORTED)

    def nvmlDeviceGetMaxMigDeviceCount(self, handle, out):
        return self._write(out, 7) if self._gpu(handle).instances else NOT_SUPPORTED

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index, out):
        return self._hand_out(self._number(handle) + 1 + index.value, out)

    def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self, handle, out):
        return self._hand_out(self._number(handle) // 100 * 100, out)


def install(monkeypatch, gpus, driver="580.65.06", status=OK):
    """Give this process a machine with these GPUs, none of which is hidden."""
    monkeypatch.setattr(pynvml, "nvmlLib", Library(gpus, driver, status))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    for name in "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "SLURM_GPUS_PER_TASK":
        monkeypatch.delenv(name, raising=False)
