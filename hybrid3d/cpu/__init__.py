"""These patches let megatron-core and vLLM run without a GPU. A GPU run never imports them."""

import logging
import os


def install() -> None:
    """Apply the patches. Call this once, before megatron-core or vLLM is imported."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    # This logger would warn that there is no CUDA runtime.
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda _: False)

    from hybrid3d.cpu import torch_shim, vllm_platform

    torch_shim.install()
    vllm_platform.install()

    from hybrid3d.cpu import delta_net, mla, moe, vllm_runner  # These need the platform.

    delta_net.install()
    moe.install()
    mla.install()
    vllm_runner.install()
