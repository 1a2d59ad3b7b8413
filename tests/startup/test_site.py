"""What `hybrid3d doctor` says of a machine."""

import resource
from dataclasses import replace
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch

from hybrid3d.commands import doctor
from hybrid3d.parallel_state import site
from hybrid3d.parallel_state.environment import Place
from tests import gpus
from tests.gpus import A100, DISPLAY, H100, H100_PCIE, L40S


def said(check, cuda="13.0", starts=True):
    return str(site.check_site(cuda, starts)[check])


@pytest.mark.parametrize(
    ("driver", "cuda", "starts", "expected"),
    [
        ("580.65.06", "13.0", True, "ok: 580.65.06 runs"),
        ("570.124.06", "13.0", False, "PROBLEM: 570.124.06 is older than torch's CUDA 13.0"),
        ("570.124.06", "13.0", True, "ok"),
        ("580.65.06", "13.0", False, "PROBLEM: 580.65.06 is new enough, but CUDA does not start"),
        ("580.65.06", None, False, "PROBLEM: 580.65.06, but torch is built without CUDA"),
    ],
)
def test_the_driver_is_held_against_torchs_cuda(driver, cuda, starts, expected, monkeypatch):
    gpus.install(monkeypatch, [H100], driver)
    assert said("driver", cuda, starts).startswith(expected)


def test_a_driver_that_does_not_answer_is_a_problem(monkeypatch):
    gpus.install(monkeypatch, [H100], status=gpus.pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    assert "PROBLEM" in said("driver") and "reboot" in said("driver")


@pytest.mark.parametrize(
    ("machine", "check", "expected"),
    [
        ([H100] * 8, "links", "ok: NVLink joins all 8"),
        ([L40S] * 2, "links", "ok: PCIe only"),
        ([replace(H100_PCIE, fabric=each) for each in "aabb"], "links", "only some pairs"),
        ([replace(H100, fabric="")] * 2, "links", "PROBLEM: these GPUs are built for NVLink"),
        ([L40S], "GPUs", "8.9, with bf16 and FP8"),
        ([A100], "GPUs", "8.0, with bf16 but no FP8"),
        ([A100, DISPLAY], "GPUs", "PROBLEM: NVIDIA T400 4GB has compute capability 7.5"),
    ],
)
def test_the_gpus_and_their_links_are_described(machine, check, expected, monkeypatch):
    gpus.install(monkeypatch, machine)
    assert expected in said(check)


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch that is built for CUDA")
def test_nccls_version_is_that_of_the_installed_library():
    assert said("NCCL") == f"ok: {version('nvidia-nccl-cu13')}"


@pytest.mark.parametrize(
    ("machine", "nccl", "hangs"),
    [("aarch64", (2, 28, 9), True), ("aarch64", (2, 29, 3), False), ("x86_64", (2, 28, 9), False)],
)
def test_an_old_nccl_is_a_problem_only_on_arm(machine, nccl, hangs, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(site, "loaded_nccl_version", lambda: nccl)
    assert ("PROBLEM" in said("NCCL")) == hangs


def test_triton_needs_the_compiler_that_cc_names_or_else_one_on_the_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert "install gcc" in said("C compiler")
    (tmp_path / "clang").touch(0o755)
    assert said("C compiler") == f"ok: {tmp_path}/clang"
    monkeypatch.setenv("CC", "icc")
    assert "PROBLEM" in said("C compiler")


def test_triton_needs_pythons_headers(tmp_path, monkeypatch):
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    assert said("Python's headers").endswith("-dev")
    (tmp_path / "Python.h").touch()
    assert said("Python's headers").startswith("ok")


def test_a_limit_on_locked_memory_is_a_problem_only_with_infiniband(tmp_path, monkeypatch):
    monkeypatch.setattr(site, "ADAPTERS", tmp_path)
    monkeypatch.setattr("resource.getrlimit", lambda _: (65536, 65536))
    assert said("locked memory").startswith("ok: 64 KiB")
    (tmp_path / "mlx5_0").mkdir()
    assert said("locked memory").startswith("PROBLEM: 64 KiB")
    monkeypatch.setattr("resource.getrlimit", lambda _: (resource.RLIM_INFINITY, 65536))
    assert said("locked memory") == "ok: unlimited"


@pytest.mark.parametrize(("files", "mib", "verdict"), [(1024, 64, "PROBLEM"), (65536, 8192, "ok")])
def test_a_containers_small_limits_are_problems(files, mib, verdict, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (1024, files))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=mib * 2**20))
    assert said("open files").startswith(verdict)
    assert said("shared memory").startswith(verdict)


def test_a_further_node_shows_only_its_problems_under_its_name(monkeypatch, capsys):
    gpus.install(monkeypatch, [H100] * 8, "535.104.05")
    monkeypatch.setattr("platform.node", lambda: "node2")
    doctor._show_verdicts(Place(8, 16, 0, 8), site.check_site("13.0", False))
    output = capsys.readouterr().out
    assert "on node2, PROBLEM: 535.104.05" in output and "ok:" not in output
