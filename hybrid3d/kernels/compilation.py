"""Compiles the Triton kernels of a dry run side by side, where a real run compiles them in turn.

Triton can compile on a thread pool, but a launch waits for its kernel. So during the dry run,
Triton's methods are replaced by ones that ask only for the compilation.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner, JITFunction

aten = torch.ops.aten
ALLOCATORS = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty


class _NotTuned(Exception):
    """Stops an autotuner before it times kernels that do not run, and saves those times."""


class _ZeroNewTensors(TorchDispatchMode):
    """Fills the tensors that kernels would have written, so that they are safe to index with."""

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), options: Any = None) -> Any:
        result = operator(*args, **options or {})
        return result.zero_() if operator.overloadpacket in ALLOCATORS else result


@contextmanager
def compiling_in_parallel(threads: int | None = None) -> Iterator[None]:
    """Make each Triton launch only start its kernel's compilation, and wait for all at the end.

    This applies to every library's kernels, in the whole process. Their outputs are zeros, on which
    torch's own operations still run. An autotuned kernel compiles all of its configs, or only the
    best if that is known.
    A kernel that fails to compile raises its error at its first real launch.

    By default, there is a thread for each core that this process may use.
    """
    launch = JITFunction.run
    tune_and_launch = Autotuner.run
    kernels: list[JITFunction] = []

    def compile_only(kernel: JITFunction, *args: Any, warmup: bool, **options: Any) -> Any:
        kernels.append(kernel)
        return launch(kernel, *args, warmup=True, **options)

    def compile_configs(tuner: Autotuner, *args: Any, warmup: bool, **options: Any) -> Any:
        try:
            return tune_and_launch(tuner, *args, warmup=True, **options)
        except _NotTuned:
            return tuner.warmup(*args, **options)

    with (
        ThreadPoolExecutor(threads or len(os.sched_getaffinity(0))) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
        # That mode holds for this thread alone, and autograd would use another for a GPU.
        torch.autograd.set_multithreading_enabled(False),
        patch.object(JITFunction, "run", compile_only),
        patch.object(Autotuner, "run", compile_configs),
        patch.object(Autotuner, "_bench", _refuse_to_time),
        _ZeroNewTensors(),
    ):
        yield
    for kernel in set(kernels):
        _forget_failures(kernel)


def _refuse_to_time(*_: Any, **__: Any) -> NoReturn:
    raise _NotTuned


def _forget_failures(kernel: JITFunction) -> None:
    """Drop the futures that Triton leaves in place of kernels, so that a launch tries again."""
    for variants, *_ in kernel.device_caches.values():
        for key, variant in list(variants.items()):
            if not isinstance(variant, CompiledKernel):
                del variants[key]
