"""Replace the CUDA calls that megatron-core makes even when it runs on a CPU."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.utils._device import _device_constructors


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(factory)
    def make(*arguments: Any, **options: Any) -> torch.Tensor:
        if isinstance(options.get("device"), str) and options["device"] == "cuda":
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def _type_as_if_cuda(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    """Report CUDA type names, which Megatron's distributed optimizer checks parameters for."""
    result = torch._C.TensorBase.type(tensor, *arguments, **options)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _no_state(*_: Any, **__: Any) -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8)


def _nothing(*_: Any, **__: Any) -> None:
    return None


def install() -> None:
    # torch lists its factories once. If it listed the stand-ins, `torch.device` would not apply.
    _device_constructors()
    stand_ins: list[tuple[Any, str, Any]] = [
        (torch.cuda, "current_device", _nothing),
        (torch.cuda, "synchronize", _nothing),
        (torch.cuda, "get_rng_state", _no_state),
        (torch.cuda.random, "get_rng_state", _no_state),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        (torch.Tensor, "type", _type_as_if_cuda),
        *((torch, name, _on_cpu(getattr(torch, name))) for name in ("zeros", "ones", "tensor")),
    ]
    for owner, name, stand_in in stand_ins:
        setattr(owner, name, stand_in)

    from megatron.core.tensor_parallel import random

    random._set_cuda_rng_state = _nothing
