"""Compiling in parallel, with Triton's real compiler and a driver that cannot launch anything."""

import threading

import pytest
import torch
import triton
from triton.compiler.errors import CompileTimeAssertionFailure

from hybrid3d.kernels.compilation import compiling_in_parallel
from tests.kernels import absent_gpu
from tests.kernels.tiny_kernel import fill


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    driver = absent_gpu.driver_for(absent_gpu.GPUS["H100"])
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    return triton.JITFunction(fill)  # `triton.jit` would give the interpreter's.


@pytest.fixture
def compiled(monkeypatch):
    """Give a list that gains the VALUE of each variant that is compiled or read from the disk."""
    values = []

    def note(src, **_):
        values.extend(src.constants.values())

    monkeypatch.setattr(triton.knobs.compilation, "listener", note)
    return values


def tuned(kernel, values, **options):
    configs = [triton.Config({"VALUE": value}) for value in values]
    tuner = triton.autotune(configs, key=[], **options)(kernel)
    tuner.cache_results = True  # The argument is ignored while the interpreter is on.
    return tuner


def test_variants_compile_at_the_same_time(kernel, monkeypatch):
    both = threading.Barrier(2, timeout=120)
    arrivals = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda **_: arrivals.append(both.wait())
    )
    with compiling_in_parallel(threads=2):
        kernel[(1,)](torch.zeros(1), 1)
        kernel[(1,)](torch.zeros(1), 2)
    assert sorted(arrivals) == [0, 1]


def test_a_real_launch_afterwards_finds_its_variant_compiled(kernel, compiled):
    with compiling_in_parallel():
        for value in 1, 2, 1:
            kernel[(1,)](torch.zeros(1), value)
    assert sorted(compiled) == [1, 2]
    with pytest.raises(AttributeError, match="launcher_cls"):  # The driver is asked to launch.
        kernel[(1,)](torch.zeros(1), 2)
    assert len(compiled) == 2


def test_all_configs_compile_and_the_autotuner_learns_nothing(kernel, compiled, tmp_path):
    tuner = tuned(kernel, [1, -1, 2, 3], do_bench=lambda *_, **__: [1.0])
    with compiling_in_parallel():
        triton.heuristics({})(tuner)[(1,)](torch.zeros(1))
    assert sorted(compiled) == [1, 2, 3]
    assert not tuner.cache
    assert not list(tmp_path.rglob("*.autotune.json"))


def test_only_the_best_config_compiles_once_an_earlier_run_has_saved_it(kernel, compiled):
    times = iter([[3.0], [1.0], [2.0]])
    earlier = tuned(triton.JITFunction(fill), [1, 2, 3], do_bench=lambda *_, **__: next(times))
    earlier.run(torch.zeros(1), grid=(1,), warmup=True)
    compiled.clear()
    with compiling_in_parallel():
        tuned(kernel, [1, 2, 3])[(1,)](torch.zeros(1))
    assert compiled == [2]


def test_a_kernel_that_cannot_compile_fails_at_its_real_launch(kernel):
    with compiling_in_parallel():
        kernel[(1,)](torch.zeros(1), -1)
    with pytest.raises(CompileTimeAssertionFailure):
        kernel[(1,)](torch.zeros(1), -1)


def test_a_compilation_that_failed_in_the_pool_is_tried_again(kernel, monkeypatch):
    def fail(**_):
        raise OSError("too many open files")

    monkeypatch.setattr(triton.knobs.compilation, "listener", fail)
    with compiling_in_parallel():
        kernel[(1,)](torch.zeros(1), 1)
    monkeypatch.setattr(triton.knobs.compilation, "listener", None)
    assert kernel.warmup(torch.zeros(1), 1, grid=(1,)).asm["cubin"]
