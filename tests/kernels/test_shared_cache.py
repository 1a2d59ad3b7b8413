"""Triton's compiled kernels outlast a Slurm job, whose own folder does not."""

import shutil

import pytest
import torch
import triton

from hybrid3d.kernels.shared_cache import SharedFolder, shared_folder
from hybrid3d.parallel_state.environment import compile_caches
from hybrid3d.startup.libraries import prepare_libraries
from tests.kernels import absent_gpu
from tests.kernels.tiny_kernel import fill


@pytest.fixture
def run_job(monkeypatch, tmp_path):
    """run_job(number) compiles a kernel in a new job, and says whether it was in the cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    driver = absent_gpu.driver_for(absent_gpu.GPUS["H100"])
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)

    def run(number, **variables):
        env = {"SLURM_JOB_ID": str(number), "TMPDIR": str(tmp_path / "node")}
        for name, value in (env | compile_caches(env) | variables).items():
            monkeypatch.setenv(name, value)
        hits = []
        with triton.knobs.cache.scope(), triton.knobs.compilation.scope():
            prepare_libraries(on_gpu=True, with_flashinfer=True)
            triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
            assert triton.JITFunction(fill).warmup(torch.zeros(1), 1, grid=(1,)).asm["cubin"]
        shutil.rmtree(tmp_path / "node")
        (hit,) = hits
        return hit

    return run


def test_the_next_job_finds_the_kernels_of_the_last_until_a_version_changes(run_job, monkeypatch):
    assert [run_job(1), run_job(2)] == [False, True]
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert not run_job(3)


def test_a_cache_folder_that_cannot_be_written_stops_no_job(run_job, tmp_path):
    (tmp_path / "home").write_text("a file")
    assert [run_job(1), run_job(2)] == [False, False]


def test_a_users_own_cache_folder_is_the_only_one_written(run_job, tmp_path):
    run_job(1, TRITON_CACHE_DIR=str(tmp_path / "node/mine"))
    assert not (tmp_path / "home").exists()


def test_a_file_that_another_node_may_be_reading_is_never_replaced(run_job):
    SharedFolder("key").put("kernel.cubin", b"first")
    SharedFolder("key").put("kernel.cubin", b"second")
    assert SharedFolder("key").get(["kernel.cubin", "other"]) == {"kernel.cubin": b"first"}
    assert [path.name for path in (shared_folder() / "key").iterdir()] == ["kernel.cubin"]
