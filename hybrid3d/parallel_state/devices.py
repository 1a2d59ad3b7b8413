"""Choose between the GPUs and the CPU, so that a job never falls back to the CPU silently."""

import os
import shutil
import warnings
from typing import TYPE_CHECKING

from hybrid3d.errors import InputError
from hybrid3d.parallel_state import nvml

if TYPE_CHECKING:
    import torch

# NVIDIA's release notes give these minimum drivers for each major version of CUDA.
OLDEST_DRIVERS = {"12": 525, "13": 580}


def hide_gpus_if_asked(wanted: str | None) -> None:
    """Apply `trainer.device=cpu`. Call this before anything looks for GPUs."""
    if wanted == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _driver() -> str | None:
    """Return the NVIDIA driver's version, or why it cannot be read.

    Return None if this process has no GPUs.
    """
    try:
        return nvml.driver_version()
    except nvml.NvmlError as error:
        return f"unreadable ({error})"


def c_compiler() -> str | None:
    """Return the path of the C compiler that Triton would use, if that exists."""
    if "CC" in os.environ:
        return shutil.which(os.environ["CC"])
    return shutil.which("gcc") or shutil.which("clang")


def choose_device(wanted: str | None, local_rank: int) -> "torch.device":
    """Return this rank's device, and make it the current one. `wanted` is `trainer.device`."""
    import torch

    with warnings.catch_warnings(record=True) as complaints:
        usable = torch.cuda.is_available()
    if usable:
        if not c_compiler():
            raise InputError("Triton needs a C compiler on every node: install gcc, or set CC")
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        return device
    if driver := _driver():
        cuda = str(torch.version.cuda)
        oldest = OLDEST_DRIVERS.get(cuda.partition(".")[0])
        needs = f"is built for CUDA {cuda}, which needs driver {oldest} or later"
        raise InputError(
            f"this machine has GPUs that torch cannot use. The NVIDIA driver is {driver}, and "
            f"torch {torch.__version__} {needs if oldest else 'is built without CUDA'}"
            + "".join(f" ({complaint.message})" for complaint in complaints[:1])
            + ". Update the driver, or set trainer.device=cpu"
        )
    if wanted == "cuda":
        raise InputError(
            "trainer.device=cuda, but torch finds no GPU: check the NVIDIA driver (nvidia-smi) "
            "and CUDA_VISIBLE_DEVICES, or set trainer.device=cpu"
        )
    return torch.device("cpu")
