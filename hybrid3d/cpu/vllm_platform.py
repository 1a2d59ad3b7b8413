"""This vLLM platform runs the official CUDA wheel on a CPU, in plain torch."""

import sys
from typing import Any

import torch
import vllm.triton_utils  # noqa: F401 (It must be loaded for `install` to patch it.)
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.platform_utils import is_pin_memory_available


class PlainCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing, because the CUDA wheel has no CPU kernels."""

    @classmethod
    def get_attn_backend_cls(cls, *_: Any, **__: Any) -> str:
        return "hybrid3d.cpu.vllm_attention.PlainAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.model_config.disable_cascade_attn = True
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return 0  # vLLM uses this only to pick defaults that hybrid3d overrides.


def install() -> None:
    # Importing vLLM has already chosen a platform, in the few modules that it loads at once.
    # An entry point would come earlier, but would be imported by every user of vLLM, on GPUs too.
    platform = PlainCpuPlatform()
    patches = {"_current_platform": platform, "current_platform": platform, "PIN_MEMORY": False}
    # vLLM takes an empty CUDA_VISIBLE_DEVICES as a sign that Triton works.
    patches["HAS_TRITON"] = False
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm."):
            vars(module).update({key: patches[key] for key in patches.keys() & vars(module)})
    is_pin_memory_available.cache_clear()
    # Where the CPU has AMX, vLLM would pack small matrices with a kernel that it lacks.
    torch.cpu._is_amx_tile_supported = lambda: False
    kernels: Any = torch.ops._C
    kernels.silu_and_mul = kernels.gelu_tanh_and_mul = (
        None  # vLLM looks them up, and calls neither.
    )
