"""The cards that `hybrid3d plan` knows, and how training reads the real one."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hybrid3d.cli import main
from hybrid3d.commands import evaluate
from hybrid3d.commands.bench.workloads import write_config
from hybrid3d.config import load_config
from hybrid3d.errors import InputError
from hybrid3d.parallel_state.cluster import GIB, card_named, local_card
from hybrid3d.parallel_state.environment import Place
from hybrid3d.startup.rank import plan_job
from tests import gpus
from tests.gpus import A100, DISPLAY, H100, H100_PCIE, L40S, Gpu

SEVEN_B = "actor_rollout_ref.model.path=Qwen/Qwen2.5-7B"
GRPO = "algorithm.adv_estimator=grpo", "actor_rollout_ref.rollout.n=8"
TP2 = "actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2"
FP8 = "actor_rollout_ref.model.fp8=true"
FP8_CACHE = "actor_rollout_ref.rollout.engine_kwargs.vllm.kv_cache_dtype=fp8"


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        assert main(["plan", SEVEN_B, *GRPO, *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def start(tmp_path, monkeypatch):
    """start(ranks, *overrides) plans a 7B model as training does, and returns job and notices."""
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2048 * GIB))
    write_config(tmp_path, "7b")

    def run(ranks, *more, planner=plan_job):
        config = load_config([f"actor_rollout_ref.model.path={tmp_path}", *GRPO, *more])
        notices = []
        return planner(config, Place(0, ranks, 0, ranks), notices), notices

    return run


def switch_rate(found):
    return (
        found["switch"]["bytes_received_full_gather"] / found["switch"]["least_seconds_full_gather"]
    )


@pytest.mark.parametrize(
    ("options", "gib", "rate"),
    [
        ("", 79.1, 450e9),
        ("--gpu b200", 178.3, 900e9),
        ("--gpu L40S", 44.4, 32e9),
        ("--gpu rtx4090", 23.5, 32e9),
        ("--gpu h100-pcie", 79.1, 64e9),
        ("--gpu-memory 47.5", 47.5, 32e9),
        ("--gpu b200 --gpu-memory 268", 268, 900e9),
    ],
)
def test_a_plan_has_its_cards_memory_and_link(options, gib, rate, plan):
    found = plan(TP2, *options.split())
    assert found["memory"]["card_bytes"] / GIB == pytest.approx(gib)
    assert switch_rate(found) == pytest.approx(rate)


@pytest.mark.parametrize("value", ["0", "-8", "nan", "inf", "80GB", "", "81559"])
def test_a_gpu_memory_that_is_no_size_in_gib_is_refused(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", SEVEN_B, f"--gpu-memory={value}"])
    assert "--gpu-memory: expected a number of GiB from 1 to" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA B200", 2250),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA L40", None),
    ],
)
def test_mfu_has_the_peak_of_the_card_that_the_driver_names(name, tflops):
    card = card_named(name)
    assert (card and card.flops / 1e12) == tflops


def test_training_takes_pipeline_stages_instead_of_tp_over_pcie(start, monkeypatch):
    gpus.install(monkeypatch, [replace(L40S, fabric="switch")] * 8)
    assert start(8)[0].actor.layout.tp > 1
    gpus.install(monkeypatch, [L40S] * 8)
    job, _ = start(8)
    assert job.actor.layout.tp == 1 and job.actor.layout.pp > 1


BRIDGED = [replace(H100_PCIE, fabric=bridge) for bridge in "aabb"]


@pytest.mark.parametrize(
    ("machine", "ranks", "rate"),
    [
        ([H100] * 8, 8, 450e9),
        ([H100_PCIE] * 8, 8, 64e9),
        ([replace(A100, name="NVIDIA A100 80GB PCIe", fabric="")] * 2, 2, 32e9),
        ([Gpu("NVIDIA A40", 46068, (8, 6))] * 2, 2, 32e9),
        (BRIDGED, 2, 300e9),
        (BRIDGED, 4, 64e9),
        ([H100], 4, 64e9),
    ],
    ids=["SXM", "PCIe", "A100 PCIe", "unknown", "a bridge", "two bridges", "a shared GPU"],
)
def test_a_node_has_nvlink_only_if_that_joins_all_of_its_ranks(machine, ranks, rate, monkeypatch):
    gpus.install(monkeypatch, machine)
    assert local_card(ranks).within_node == rate


def test_a_slurm_task_that_sees_only_its_own_gpu_still_finds_nvlink(monkeypatch):
    gpus.install(monkeypatch, [H100])
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    assert local_card(8).within_node == 450e9


@pytest.mark.parametrize(
    ("visible", "order", "ranks", "gib", "guessed"),
    [
        ("1,2,3,4", "PCI_BUS_ID", 4, 79.5, False),
        ("0", "PCI_BUS_ID", 1, 3.5, False),
        ("0,1,2,3", None, 4, 79.5, True),
        (None, None, 4, 79.5, True),
        (None, None, 5, 3.5, True),
        (f"{gpus.uuid(2)}, GPU-3a", None, 2, 79.5, False),
        ("GPU-0", None, 1, 3.5, False),
        ("1,9,2", "PCI_BUS_ID", 2, 79.5 / 2, False),
    ],
)
def test_only_the_gpus_that_the_job_uses_count(visible, order, ranks, gib, guessed, monkeypatch):
    gpus.install(monkeypatch, [DISPLAY, A100, A100, A100, A100])
    for name, value in ("CUDA_VISIBLE_DEVICES", visible), ("CUDA_DEVICE_ORDER", order):
        if value:
            monkeypatch.setenv(name, value)
    card = local_card(ranks)
    assert card.memory / GIB == gib
    assert any("CUDA_DEVICE_ORDER=PCI_BUS_ID" in notice for notice in card.notices) == guessed


@pytest.mark.parametrize(("visible", "gib"), [("MIG-0-1", 9.5), ("0", 39.5)])
def test_a_mig_instance_has_only_its_own_memory(visible, gib, monkeypatch):
    gpus.install(monkeypatch, [replace(A100, instances=(40960, 10240))])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert local_card(1).memory / GIB == gib


@pytest.mark.parametrize("planner", [plan_job, evaluate.plan])
@pytest.mark.parametrize(
    ("status", "said"),
    [
        (gpus.OK, "does not report the memory of NVIDIA GB10"),
        (gpus.pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "version mismatch"),
    ],
)
def test_a_job_that_cannot_be_planned_says_so(status, said, planner, start, monkeypatch):
    gpus.install(monkeypatch, [Gpu("NVIDIA GB10", None, (12, 1))], status=status)
    _, (notice,) = start(1, planner=planner)
    assert said in notice and "keep their defaults" in notice


def test_a_machine_without_a_driver_is_not_planned_for(start, monkeypatch):
    gpus.install(monkeypatch, [], status=gpus.pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    assert start(1)[1] == []


@pytest.mark.parametrize("setting", [FP8, FP8_CACHE])
def test_fp8_is_refused_by_its_key_on_a_card_without_it(setting, start, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", SEVEN_B, setting, "--gpu=a100"])
    assert f"{setting} needs a GPU with FP8" in capsys.readouterr().err
    gpus.install(monkeypatch, [Gpu("NVIDIA A40", 46068, (8, 6))] * 8)
    with pytest.raises(InputError, match=f"{setting} needs a GPU with FP8.*NVIDIA A40"):
        start(8, setting)


@pytest.mark.parametrize("card", ["--gpu=l40s", "--gpu=b200", "--gpu-memory=80"])
def test_fp8_is_planned_on_a_card_that_may_have_it(card, plan):
    assert plan(FP8_CACHE, card)["fits"]


def test_a_run_that_trained_in_fp8_is_evaluated_on_a_card_without_it(start, monkeypatch):
    gpus.install(monkeypatch, [A100])
    monkeypatch.setattr("hybrid3d.job.roles._has_transformer_engine", lambda: True)
    assert start(1, FP8, planner=evaluate.plan)[1] == []
    with pytest.raises(InputError, match="kv_cache_dtype=fp8 needs a GPU with FP8"):
        start(1, FP8_CACHE, planner=evaluate.plan)


def test_an_fp8_cache_holds_twice_the_tokens_and_is_refused_on_a_card_without_fp8(
    plan, start, monkeypatch
):
    our_fp8 = "actor_rollout_ref.rollout.kv_cache_dtype=fp8"
    fixed = f"actor_rollout_ref.rollout.engine_kwargs.vllm.kv_cache_memory_bytes={4 * GIB}"
    in_bf16 = plan(fixed)["memory"]["kv_cache_tokens"]
    assert plan(fixed, our_fp8)["memory"]["kv_cache_tokens"] == pytest.approx(2 * in_bf16, rel=0.02)
    gpus.install(monkeypatch, [A100])
    with pytest.raises(InputError, match=r"rollout\.kv_cache_dtype=fp8 needs a GPU with FP8"):
        start(1, our_fp8, planner=evaluate.plan)


def test_a_plan_refuses_an_fp8_cache_where_a_gpu_would_run_vllms_step(capsys):
    settings = (
        "actor_rollout_ref.rollout.kv_cache_dtype=fp8",
        "actor_rollout_ref.model.dtype=float32",
    )
    with pytest.raises(SystemExit, match="2"):
        main(["plan", SEVEN_B, *GRPO, *settings])
    assert "has no kernels for float32" in capsys.readouterr().err
