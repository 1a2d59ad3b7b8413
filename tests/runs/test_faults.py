"""Injected faults: the run recovers, or ends on all ranks and says why. It never hangs."""

import os
import resource
import signal
import sys
import time
from functools import partial

import pytest
import torch

from hybrid3d.config import load_config
from hybrid3d.job.job import resolve
from hybrid3d.launch import MOST_RESTARTS, launch
from hybrid3d.parallel_state.environment import compile_caches, find_place, rendezvous
from tests import oracle, ranks, tiny
from tests.ranks import TIMEOUT, before
from tests.runs.faults import overflowing

slow = pytest.mark.ranks


def last_metrics(tmp_path):
    return tiny.read_lines(tmp_path / "run/metrics.jsonl")[-1]


def short_of_memory(rank, rows=96):
    """On rank 1, in the backward pass of a long row, after others have added their gradients."""
    from hybrid3d.training.layers.heads import _LogProbs

    def check(context, _):
        if rank == 1 and len(context.saved_tensors[0]) and context.head.rows > rows:
            raise torch.OutOfMemoryError

    from hybrid3d.training.layers.heads import LogProbHead

    before(LogProbHead, "forward", lambda head, _, batch: vars(head).update(rows=len(batch.ids)))
    before(_LogProbs, "backward", check)


def fit_short_of_memory(world, overrides):
    short_of_memory(world.rank)
    return ranks.fit(world, overrides)


@slow
def test_out_of_memory_at_dp2_is_repeated_in_place_with_the_same_gradient(models, job, tmp_path):
    overrides = job(models("llama"), actor__ppo_max_token_len_per_gpu=140)
    results = ranks.run(2, fit_short_of_memory, overrides)
    plain = oracle.Run(load_config(overrides))
    for step in 1, 2:
        plain.step(tiny.read_lines(tmp_path / f"samples/{step}.jsonl"))
    oracle.assert_same_gradients(
        [r["gradients"]["actor"] for r in results], plain.gradients["actor"]
    )
    assert (cuts := last_metrics(tmp_path)["fallback/out_of_memory"]) > 0
    assert resolve(load_config(overrides), 2).fallbacks.budget_scale == 0.8**cuts


@slow
def test_out_of_memory_under_fsdp_restarts_with_less_and_no_prefetch(models, job, tmp_path):
    fsdp = {"actor__strategy": "fsdp2", "actor__fsdp_config__forward_prefetch": True}
    overrides = job(models("llama"), actor__ppo_max_token_len_per_gpu=120, **fsdp)
    run = ranks.Launched(2, overrides, short_of_memory)
    assert run.statuses() == [1, 75]
    assert "rank 1 ran out of memory in phase update_actor" in run.output(1)
    assert "after another rank had failed" in run.output(0)
    assert not resolve(load_config(overrides), 2).actor.fsdp.forward_prefetch
    assert "after 1 x out_of_memory" in ranks.Launched(2, overrides, short_of_memory).succeeds()
    counts = {k: v for k, v in last_metrics(tmp_path).items() if k.startswith("fallback/") and v}
    assert counts == {"fallback/out_of_memory": 1}


def never_enough_memory(rank):
    short_of_memory(1, rows=16)


@slow
@pytest.mark.parametrize(
    ("fault", "message", "counted"),
    [
        (never_enough_memory, "8 fallbacks have not helped", None),
        (partial(overflowing, (1, 3, 4, 5)), "not finite, 3 times in a row", 3),
    ],
    ids=["memory", "gradient"],
)
def test_fallbacks_are_bounded(fault, message, counted, models, job, tmp_path):
    run = ranks.Launched(1, job(models("llama"), steps=9), fault)
    assert run.statuses() == [1] and message in run.output() and "Traceback" not in run.output()
    if counted:
        last = last_metrics(tmp_path)
        assert (last["step"], last["fallback/skipped_update"]) == (4, counted)
        assert (tmp_path / "run/global_step_4").is_dir(), "the finished steps are saved"


def misplacing(only_if_moved, value, rank):
    """Spoils a received part of one tensor, on rank 1."""
    from hybrid3d.reshard.manager import MegatronVLLMShardingManager as Manager

    enter = Manager.__enter__

    def spoilt(manager):
        enter(manager)
        if rank == 1 and (
            manager.lent_weight_bytes > manager.shard_bytes * 0.4 or not only_if_moved
        ):
            manager.weights["model.layers.1.mlp.down_proj.weight"][:, :24] *= value

    Manager.__enter__ = spoilt


@slow
def test_disagreeing_log_probs_fall_back_to_the_training_tp(models, job, tmp_path):
    overrides, fault = job(models("llama"), tp=2), partial(misplacing, True, -3)
    run = ranks.Launched(2, overrides, fault)
    run.processes[0].join()
    assert run.signal(signal.SIGKILL).statuses()[0] == 75
    assert "from now on, generation runs at the training TP" in run.output()
    assert "generation    TP2 x 1 replicas" in ranks.Launched(2, overrides, fault).succeeds()
    assert last_metrics(tmp_path)["fallback/logprob_mismatch"] == 1


def other_temperature(rank):
    from hybrid3d.training.layers.heads import LogProbHead

    before(LogProbHead, "forward", lambda head, *_: vars(head).update(scale=3))


@slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (partial(misplacing, False, -3), "is model.layers.1.mlp.down_proj.weight, on ranks [1]"),
        (other_temperature, "All weights are equal"),
    ],
    ids=["weights", "maths"],
)
def test_a_disagreement_that_stays_names_the_first_tensor(fault, message, models, job):
    layout = {"pp": 2, "actor__megatron__override_transformer_config": "{}"}
    ends = "actor_rollout_ref.actor.megatron.override_transformer_config"
    overrides = [*job(models("llama"), **layout), f"{ends}.num_layers_in_last_pipeline_stage=1"]
    run = ranks.Launched(2, overrides, fault)
    run.processes[0].join()
    assert run.signal(signal.SIGKILL).statuses()[0] == 1
    assert message in run.output()


def hanging(rank):
    from hybrid3d.training.engine import TrainableEngine

    if rank == 1 and os.environ.get("NCCL_ALGO") != "Ring":
        before(TrainableEngine, "step", lambda *_: time.sleep(999))


@slow
def test_a_hang_names_the_rank_and_phase_and_restarts_with_ring(models, job, tmp_path):
    overrides = job(models("llama"), steps=1, **TIMEOUT)
    run = ranks.Launched(2, overrides, hanging)
    assert run.statuses() == [75, 75]
    assert "rank 1, in phase update_actor, made no progress" in run.output(1)
    assert "test_faults.py" in run.output(1), "its stack"
    ranks.Launched(2, overrides, expecting_ring).succeeds()
    assert last_metrics(tmp_path)["fallback/failed_collective"] == 1


def expecting_ring(rank):
    import torch.distributed as dist

    before(dist, "init_process_group", lambda *_: os.environ["NCCL_ALGO"] == "Ring" or sys.exit(9))


@slow
def test_a_lost_rank_is_a_failed_collective_on_the_others(models, job, tmp_path):
    run = ranks.Launched(2, job(models("llama"), steps=99))
    run.until((tmp_path / "run/metrics.jsonl").exists).signal(signal.SIGKILL, slice(1, 2))
    assert run.statuses() == [75, -9]
    assert "rank 0, in phase " in run.output() and "had a collective fail" in run.output()


def aborting(rank):
    from hybrid3d.training.engine import TrainableEngine

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    before(TrainableEngine, "step", lambda *_: os.abort())


@slow
def test_an_abort_as_nccl_makes_it_is_remembered_with_its_stacks(models, job, tmp_path):
    overrides = job(models("llama"))
    assert ranks.Launched(2, overrides, aborting).statuses() == [-signal.SIGABRT] * 2
    assert "learner.py" in (tmp_path / "run/fallbacks/failed_collective.1").read_text()
    assert resolve(load_config(overrides), 2).fallbacks.counts["failed_collective"] == 1


def seeing_another_fallback(rank):
    from hybrid3d.runs.fallbacks import Fallbacks

    before(Fallbacks, "settings", lambda fallbacks, _: fallbacks.counts.update(out_of_memory=rank))


@slow
def test_ranks_that_would_cut_the_batch_differently_do_not_start(models, job):
    run = ranks.Launched(2, job(models("llama")), seeing_another_fallback)
    run.processes[0].join()
    assert run.signal(signal.SIGKILL).statuses()[0] == 75 and "different fallbacks" in run.output()


def failing_in(place, rank):
    from hybrid3d.checkpoint import saver
    from hybrid3d.training import passes

    def fail(*_):
        if rank == 1 and os.path.exists(os.environ["STARTED"]):
            raise ZeroDivisionError("the first cause")

    before(*{"packing": (passes, "pack"), "a save": (saver, "_host_copy")}[place], fail)


REWARD = """\
import os
def compute_score(**_):
    if os.environ["RANK"] == "1":
        raise ZeroDivisionError("the first cause")
    return 0
"""


@slow
@pytest.mark.parametrize("place", ["the reward", "packing", "a save"])
def test_an_error_on_one_rank_ends_all_and_is_shown(place, models, job, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    reward = {"custom_reward_function__path": tmp_path / "reward.py"} if "reward" in place else {}
    fault = None if reward else partial(failing_in, place)
    overrides = job(models("llama"), pp=2, trainer__save_freq=1, **reward)
    run = ranks.Launched(2, overrides, fault, STARTED=str(tmp_path / "run/config.yaml"))
    assert run.statuses() == [1, 1]
    assert "ZeroDivisionError: the first cause" in run.output(0 if reward else 1)
    assert not any(resolve(load_config(overrides), 2).fallbacks.counts.values())


def dawdling(rank):
    from vllm import LLMEngine

    if rank == 1:
        before(LLMEngine, "step", lambda *_: time.sleep(1))


@slow
def test_a_slow_replica_is_not_dead_and_the_wait_is_reported(models, job, tmp_path):
    settings = {"rollout__decode_steps": 1, "rollout__ignore_eos": True, "steps": 1}
    ranks.Launched(2, job(models("llama"), **settings, **TIMEOUT), dawdling).succeeds()
    assert last_metrics(tmp_path)["timing_s/wait_for_slowest_replica"] > 8


RANK = """\
import os, pathlib, signal, sys, time
log, plan = pathlib.Path(sys.argv[1]), sys.argv[2]
if os.environ["RANK"] == "0":
    time.sleep(60 * (plan != "done"))
    sys.exit()
with log.open("a") as file:
    print(os.environ["HYBRID3D_JOB"], file=file)
if plan == "abort":
    os.abort() if len(log.read_text().split()) == 1 else sys.exit(3)
if plan == "signal":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    os.kill(os.getppid(), signal.SIGUSR1)
    time.sleep(60)
sys.exit(0 if plan == "done" else 75 if len(log.read_text().split()) < int(plan) else 3)
"""


@pytest.mark.parametrize(
    ("plan", "status", "starts"),
    [
        ("done", 0, 1),
        ("3", 3, 3),
        ("99", 75, 1 + MOST_RESTARTS),
        ("signal", 138, 1),
        ("abort", 3, 2),
    ],
)
def test_the_launcher_restarts_on_request_and_passes_signals_on(
    plan, status, starts, tmp_path, monkeypatch
):
    (tmp_path / "one_rank.py").write_text(RANK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert launch("one_rank", [str(tmp_path / "log"), plan], 2) == status
    jobs = (tmp_path / "log").read_text().split()
    assert (len(jobs), len(set(jobs))) == (starts, 1)


def test_two_slurm_jobs_share_no_port_and_no_cache():
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "1", "SLURM_PROCID": "3"}
    jobs = [step | {"SLURM_LOCALID": "3", "SLURM_JOB_ID": number} for number in ("41", "42")]
    assert {find_place(env) for env in jobs} == {(3, 4, 3, 4)}
    assert len({rendezvous(find_place(env), env) for env in jobs}) == 2
    assert len({folder for env in jobs for folder in compile_caches(env).values()}) == 6


@slow
def test_two_runs_at_once_both_finish(models, job, tmp_path):
    jobs = (job(models("llama"), trainer__default_local_dir=tmp_path / name) for name in "ab")
    for run in [ranks.Launched(2, overrides) for overrides in jobs]:
        assert "step 2/2" in run.succeeds()
