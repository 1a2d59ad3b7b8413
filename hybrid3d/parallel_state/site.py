"""Check what hybrid3d needs of a machine, and cannot install or set by itself."""

import ctypes
import platform
import resource
import shutil
import sysconfig
from pathlib import Path
from typing import NamedTuple

from hybrid3d.parallel_state import nvml
from hybrid3d.parallel_state.cluster import FP8_CAPABILITY, GIB
from hybrid3d.parallel_state.devices import OLDEST_DRIVERS, c_compiler

BF16_CAPABILITY = (8, 0)
OLDEST_NCCL_ON_ARM = (2, 29, 3)  # Before it, a race in NCCL's proxy could hang jobs across nodes.
ADAPTERS = Path("/sys/class/infiniband")  # RoCE adapters are listed there too.
SHARED_MEMORY = Path("/dev/shm")
ENOUGH_OPEN_FILES = 4096


class Verdict(NamedTuple):
    """Says what a check found, and what to do if that is a problem."""

    found: str
    cure: str = ""

    def __str__(self) -> str:
        return f"PROBLEM: {self.found}; {self.cure}" if self.cure else f"ok: {self.found}"


def check_site(cuda: str | None, cuda_starts: bool) -> dict[str, Verdict]:
    """Return this node's verdicts by name, given torch's CUDA version and whether that starts."""
    try:
        driver = nvml.driver_version()
        gpus = nvml.visible_gpus().gpus
    except nvml.NvmlError as error:
        cure = "see that nvidia-smi works; a driver that was updated needs a reboot"
        verdicts = {"driver": Verdict(f"NVML cannot read the GPUs ({error})", cure)}
    else:
        verdicts = {"driver": _driver(driver, cuda, cuda_starts)}
        if gpus:
            verdicts["GPUs"] = _capability(gpus)
        if len(gpus) > 1:
            verdicts["links"] = _links(gpus)
    return verdicts | {
        "NCCL": _nccl(),
        "C compiler": _compiler(),
        "Python's headers": _headers(),
        "locked memory": _locked_memory(),
        "open files": _open_files(),
        "shared memory": _shared_memory(),
    }


def _driver(driver: str | None, cuda: str | None, cuda_starts: bool) -> Verdict:
    if driver is None:
        return Verdict("no GPU is visible, so jobs run on the CPU")
    if cuda is None:
        return Verdict(f"{driver}, but torch is built without CUDA", "install torch for CUDA")
    if cuda_starts:  # An older driver does too, with cuda-compat.
        return Verdict(f"{driver} runs torch's CUDA {cuda}")
    oldest = OLDEST_DRIVERS.get(cuda.partition(".")[0], 0)
    if int(driver.partition(".")[0]) < oldest:
        cure = f"update it to {oldest} or later, or install NVIDIA's cuda-compat package"
        return Verdict(f"{driver} is older than torch's CUDA {cuda}", cure)
    cure = "see that you may open /dev/nvidia*, and that nvidia-fabricmanager runs on NVSwitch"
    return Verdict(f"{driver} is new enough, but CUDA does not start", cure)


def _capability(gpus: list[nvml.Gpu]) -> Verdict:
    oldest = min(gpus, key=lambda gpu: gpu.capability)
    major, minor = oldest.capability
    found = f"{oldest.name} has compute capability {major}.{minor}"
    if oldest.capability < BF16_CAPABILITY:
        cure = "use Ampere or later, and leave this one out of CUDA_VISIBLE_DEVICES"
        return Verdict(f"{found}, without bf16", cure)
    if oldest.capability < FP8_CAPABILITY:
        return Verdict(f"{found}, with bf16 but no FP8")
    return Verdict(f"{found}, with bf16 and FP8")


def _links(gpus: list[nvml.Gpu]) -> Verdict:
    if nvml.all_on_nvlink(gpus):
        return Verdict(f"NVLink joins all {len(gpus)} GPUs")
    if any(other.uuid in gpu.nvlink_peers for gpu in gpus for other in gpus):
        return Verdict("NVLink joins only some pairs, so layouts are planned for PCIe")
    if any("SXM" in gpu.name or "HBM3" in gpu.name for gpu in gpus):
        cure = "see that nvidia-fabricmanager runs, and read `nvidia-smi nvlink --status`"
        return Verdict("these GPUs are built for NVLink, but only PCIe joins them", cure)
    return Verdict("PCIe only, on which TP is slow; leave the layout to the planner")


def loaded_nccl_version() -> tuple[int, int, int] | None:
    """Return the version of the NCCL that torch has loaded, which a site's own may replace."""
    code = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(code))
    except OSError:
        return None
    return code.value // 10000, code.value // 100 % 100, code.value % 100


def _nccl() -> Verdict:
    version = loaded_nccl_version()
    if version is None:
        return Verdict("torch has loaded none", "GPUs need a torch that is built for CUDA")
    found = ".".join(map(str, version))
    if platform.machine() == "aarch64" and version < OLDEST_NCCL_ON_ARM:
        cure = "use torch's own: take the site's out of LD_LIBRARY_PATH and LD_PRELOAD"
        return Verdict(f"{found} can hang across ARM nodes", cure)
    return Verdict(found)


def _compiler() -> Verdict:
    if compiler := c_compiler():
        return Verdict(compiler)
    return Verdict("Triton needs one on a GPU, and there is none", "install gcc, or set CC")


def _headers() -> Verdict:
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if header.exists():
        return Verdict(str(header))
    package = f"python{sysconfig.get_python_version()}-dev"
    return Verdict(f"Triton needs {header} on a GPU, and it is missing", f"install {package}")


def _locked_memory() -> Verdict:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Verdict("unlimited")
    found = f"{limit // 1024:,} KiB"
    if not any(ADAPTERS.glob("*")):
        return Verdict(f"{found}, and there is no InfiniBand to need more")
    cure = (
        "have memlock made unlimited in /etc/security/limits.conf, with LimitMEMLOCK=infinity "
        "for slurmd, or with Docker's --ulimit memlock=-1"
    )
    return Verdict(f"{found}, so InfiniBand may fail to register its buffers", cure)


def _open_files() -> Verdict:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit < ENOUGH_OPEN_FILES:
        cure = "have the hard limit raised (ulimit -Hn)"
        return Verdict(f"{limit:,}, which many ranks or episodes can exceed", cure)
    return Verdict(f"{limit:,}")


def _shared_memory() -> Verdict:
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    found = f"{free / GIB:.1f} GiB free in {SHARED_MEMORY}"
    if free < GIB:
        return Verdict(f"{found}, where NCCL's ranks meet", "give Docker --shm-size=8g")
    return Verdict(found)
