"""All that lets megatron-core and vLLM run without a GPU. Never imported on one."""

import logging
import os


def install() -> None:
    """Call once, before either library is imported."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda _: False)  # "no CUDA runtime"

    from hybrid3d.cpu import torch_shim, vllm_platform

    torch_shim.install()
    vllm_platform.install()

    from hybrid3d.cpu import mla, moe  # they import parts of vLLM that ask for the platform

    moe.install()
    mla.install()
