"""Makes torch and Triton believe in a GPU that is absent, which is enough to compile for it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget


class Gpu(NamedTuple):
    architecture: int
    shared_kib: int  # the most that one program may have
    sms: int


GPUS = {
    "A100": Gpu(80, 163, 108),
    "A10": Gpu(86, 99, 72),
    "L40S": Gpu(89, 99, 142),
    "H100": Gpu(90, 227, 132),
    "B200": Gpu(100, 227, 148),
    "RTX5090": Gpu(120, 99, 170),
}


def driver_for(gpu):
    """Return a driver for Triton that names this GPU, and cannot launch anything."""
    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", gpu.architecture, 32),
    )


def pretend(gpu):
    """Make every tensor seem to be on this GPU, for good. Use this only `in_new_process`."""
    properties = SimpleNamespace(
        major=gpu.architecture // 10,
        minor=gpu.architecture % 10,
        shared_memory_per_block_optin=gpu.shared_kib * 1024,
        multi_processor_count=gpu.sms,
    )
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.Tensor.is_cuda = True
    triton.runtime.driver.set_active(driver_for(gpu))


def in_new_process(module, *arguments, cache):
    """Run a module with Triton's compiler and no real GPU, and return the JSON that it prints."""
    changes = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | changes,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
