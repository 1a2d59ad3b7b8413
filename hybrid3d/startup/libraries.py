"""Prepares this process for megatron-core and vLLM."""

import logging
import os
import sys
import warnings

from hybrid3d.parallel_state.environment import compiles_into_job_folder


def prepare_libraries(on_gpu: bool, with_flashinfer: bool = False) -> None:
    """Call this before megatron-core or vLLM is imported. On a CPU it installs `hybrid3d.cpu`."""
    warnings.filterwarnings("ignore", module=r"megatron\.")  # mostly about optional libraries
    # megatron-core calls two collectives by names that torch has deprecated.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated")
    logging.getLogger("fla.utils.env").setLevel(logging.ERROR)  # It asks for a newer Triton.
    if not with_flashinfer:
        # FlashInfer compiles its kernels with nvcc, and downloads others. vLLM prefers it on
        # Blackwell, and for some layers wherever it finds a toolkit. Both libraries do without it.
        sys.modules.setdefault("flashinfer", None)  # type: ignore[arg-type]
    if not on_gpu:
        from hybrid3d import cpu

        cpu.install()
    elif compiles_into_job_folder(os.environ):
        from hybrid3d.kernels.shared_cache import share_compiled_kernels

        share_compiled_kernels()
