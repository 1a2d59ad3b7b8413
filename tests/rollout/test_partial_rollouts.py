"""Responses that span several steps, under `trainer.v1.trainer_mode=colocate_async`."""

import json
import math
import random
import signal
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from hybrid3d.batch.agreement import LEAST_TOKENS, check_log_probs
from hybrid3d.checkpoint.export import export
from hybrid3d.config import load_config
from hybrid3d.data.order import Order
from hybrid3d.errors import Disagreement, InputError
from hybrid3d.job.job import resolve
from hybrid3d.job.schedule import Schedule, schedule_of
from tests import ROOT, oracle, ranks, tiny
from tests.batches import batch_of, by_hand
from tests.checkpoints import assert_same_end

PARTIAL = "trainer.v1.trainer_mode=colocate_async"
THRESHOLD = "trainer__v1__sampler__max_off_policy_threshold"
ROWS, N, LONGEST = 24, 3, 60


def limits(row):
    """One response in eight is far longer than the others."""
    rng = random.Random(row)
    return [rng.randint(40, LONGEST) if rng.random() < 1 / 8 else rng.randint(2, 9) for _ in "abc"]


@pytest.fixture
def partial_job(models, job, tmp_path):
    """One epoch of six steps, over prompts whose responses have known lengths."""
    rows = [tiny.row(f"row {i}", max_response_length=limits(i)) for i in range(ROWS)]
    settings = {
        "data__train_files": tiny.write_rows(tmp_path / "tailed.jsonl", rows),
        "data__max_response_length": LONGEST,
        "rollout__n": N,
        "rollout__ignore_eos": True,
        "rollout__decode_steps": 2,
        "trainer__v1__trainer_mode": "colocate_async",
        "trainer__total_epochs": 1,
        "steps": "null",
    }

    def overrides(family="llama", shape=None, **changes):
        return job(models(family, **shape or {}), **settings | changes)

    return overrides


def dumps(folder):
    paths = (folder / f"samples/{step}.jsonl" for step in range(1, 99))
    return [tiny.read_lines(path) for path in paths if path.exists()]


def lags(steps):
    return [done - s["versions"][0] for done, samples in enumerate(steps) for s in samples]


def assert_each_prompt_trained_once_at_its_full_lengths(steps):
    lengths = [(s["row"], len(s["response_ids"])) for samples in steps for s in samples]
    assert sorted(lengths) == sorted((row, n) for row in range(ROWS) for n in limits(row))


@given(st.integers(1, 6), st.integers(0, 4), st.integers(0, 24), st.randoms())
def test_no_group_grows_too_stale_whichever_finish_first(size, max_lag, ahead, rng):
    schedule, lags = Schedule(size, size + min(ahead, max_lag * size), max_lag, True), []
    for _ in range(12):
        lags += [0] * (schedule.in_flight - len(lags))
        due = schedule.count_due(lags)
        assert due <= size
        lucky = rng.choice([rng.sample(range(due, len(lags)), size - due), range(due - size, 0)])
        taken = {*range(due), *(place % len(lags) for place in lucky)}
        lags = [lag + 1 for place, lag in enumerate(lags) if place not in taken]
        assert max(lags, default=0) <= max_lag


def test_the_defaults_correct_for_stale_tokens_and_drop_nothing():
    config = load_config([PARTIAL, "data.train_batch_size=8"], notices := [])
    assert config.algorithm.rollout_correction.rollout_is == "token" and not notices
    assert schedule_of(config) == Schedule(8, 16, 3, True)
    plain = load_config(["trainer.v1.colocate_async.num_warmup_batches=2"], notices)
    assert plain.algorithm.rollout_correction.rollout_is is None
    assert schedule_of(plain) == Schedule(1024, 1024, 0, True) and "no effect" in notices[0]


def test_null_turns_the_correction_and_the_limit_off():
    nulls = "algorithm.rollout_correction.rollout_is", THRESHOLD.replace("__", ".")
    config = load_config([PARTIAL, *(f"{key}=null" for key in nulls)], notices := [])
    assert config.algorithm.rollout_correction.rollout_is is None
    assert schedule_of(config).max_lag == math.inf and "without correction" in notices[0]


def test_more_batches_ahead_than_the_limit_allows_are_refused(partial_job):
    overrides = partial_job(trainer__v1__colocate_async__num_warmup_batches=3.5, **{THRESHOLD: 4})
    with pytest.raises(InputError, match=r"num_warmup_batches=3\.5 must be at least 1 below"):
        resolve(load_config(overrides), 1)


@pytest.mark.parametrize("strategy", ["wait", "drop"])
def test_a_resumed_run_keeps_its_number_of_steps(strategy):
    given = [PARTIAL, "data.train_batch_size=4", "trainer.total_epochs=1"]
    config = load_config([*given, f"trainer.v1.sampler.max_off_policy_strategy={strategy}"])
    before, after = Order(config, 240, 0), Order(config, 240, 0)
    for _ in range(30 + 1 + 2 * (strategy == "drop")):  # trained, in flight, and dropped
        before.draw()
    assert after.resume(before.position, 30, pending=4) and after.total_steps == 60


def test_only_the_tokens_of_the_current_weights_are_compared_with_vllms():
    config = load_config(["actor_rollout_ref.model.dtype=float32"])
    batch = batch_of(ranks.ALONE, by_hand([100]))
    batch.trajectories[0].tokens.versions[-1] = 1
    stale_differ = torch.tensor([-3.0] * 99 + [0.0]) + batch.tokens.rollout_log_probs
    check_log_probs(batch, stale_differ, 1, config.model, config.rollout)
    with pytest.raises(Disagreement, match=r"differ by 0\.5 "):
        check_log_probs(batch, stale_differ - 0.5 * LEAST_TOKENS, 1, config.model, config.rollout)


def fit_and_keep_the_routing(world, overrides):
    routing = []
    with ranks.trainer_for(world, overrides) as trainer:
        engines, generate = ranks.engines(trainer.session).trained, trainer.session.generate
        gradients = {name: ranks.record_gradients(engine) for name, engine in engines.items()}

        def keeping():
            if batch := generate():
                routing.append(ranks.whole_routing(batch))
            return batch

        trainer.session.generate = keeping
        ranks.loop(trainer).fit()
    return gradients, routing


RUNS = {
    "GRPO": (1, "llama", {"actor__ppo_mini_batch_size": 2, "actor__use_kl_loss": True}),
    "PPO on two replicas that claim groups": (
        2,
        "qwen2",
        {"algorithm__adv_estimator": "gae", "rollout__max_num_seqs": 6, "pp": 2, THRESHOLD: 3},
    ),
    "routing replay on two replicas of two ranks": (
        4,
        "qwen3_moe",
        {"actor__router_replay__mode": "R3", "gen_tp": 2, "ep": 2, "rollout__max_num_seqs": 8},
    ),
}


@pytest.mark.ranks
@pytest.mark.parametrize("name", RUNS)
def test_the_gradient_is_the_oracles_on_the_dumped_trajectories(name, partial_job, tmp_path):
    size, family, settings = RUNS[name]
    overrides = partial_job(family, actor__optim__lr=3e-3, **settings)
    results = ranks.run(size, fit_and_keep_the_routing, overrides)
    plain, steps = oracle.Run(config := load_config(overrides)), dumps(tmp_path)
    sampled_by = []  # the oracle's weights under each version
    for samples, routing in zip(steps, results[0][1], strict=True):
        sampled_by.append(oracle.load(config.model.path))
        sampled_by[-1].load_state_dict(plain.models["actor"].state_dict())
        plain.step(plain.with_routing(samples, routing) if family == "qwen3_moe" else samples)
    for model, expected in plain.gradients.items():
        oracle.assert_same_gradients([gradients[model] for gradients, _ in results], expected, 5e-4)

    spanning = [s for samples in steps for s in samples if len(set(s["versions"])) > 1]
    assert spanning or size > 1  # among several replicas, timing decides what is interrupted
    assert 0 < max(lags(steps)) < settings.get(THRESHOLD, 4)
    for sample in spanning:
        pair, versions = (sample["prompt_ids"], sample["response_ids"]), sample["versions"]
        under = {v: oracle.log_probs_and_entropy(sampled_by[v], *pair)[0] for v in set(versions)}
        expected = [under[version][place].item() for place, version in enumerate(versions)]
        assert sample["rollout_log_probs"] == pytest.approx(expected, abs=2e-3)
    assert_each_prompt_trained_once_at_its_full_lengths(steps)

    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    for done, (row, samples) in enumerate(zip(metrics, steps, strict=True)):
        worst = row["training/off_policy/trajectory_staleness_worst/max"]
        assert worst == done - min(sample["versions"][0] for sample in samples)
        assert row.get("rollout/logprob_diff_max", 0) < 1e-4
    assert max(row["rollout_corr/rollout_is_max"] for row in metrics) > 1.05


@pytest.mark.ranks
@pytest.mark.parametrize("algorithm", ["grpo", "dapo"])
def test_a_killed_run_goes_on_with_its_unfinished_responses(algorithm, partial_job, tmp_path):
    def start(name):
        places = {"trainer__default_local_dir": tmp_path / name / "run"}
        places |= {"trainer__rollout_data_dir": tmp_path / name / "samples"}
        if algorithm == "dapo":
            (tmp_path / "reward.py").write_text(
                "def compute_score(solution_str, **_):\n    return len(solution_str) % 3 == 0"
            )
            places |= {"custom_reward_function__path": tmp_path / "reward.py", "steps": 5}
            places |= {"algorithm__filter_groups": "{enable:true,metric:score}"}
            places |= {"trainer__total_epochs": 3}
        return ranks.Launched(1, partial_job(trainer__save_freq=1, **places))

    start("whole").succeeds()
    killed = start("parts").until((tmp_path / "parts/run/global_step_2").exists)
    assert killed.signal(signal.SIGKILL).statuses() == [-signal.SIGKILL]  # and its lock is free
    assert not (tmp_path / "parts/run/global_step_5").exists()
    assert "resumed from" in start("parts").succeeds()
    steps = dumps(tmp_path / "parts")
    assert steps == dumps(tmp_path / "whole")
    assert any(min(s["versions"]) < 2 <= max(s["versions"]) for each in steps for s in each)
    assert_same_end(tmp_path / "parts/run", tmp_path / "whole/run", len(steps))
    if algorithm == "grpo":
        assert_each_prompt_trained_once_at_its_full_lengths(steps)
    else:
        scores = [{s["score"] for s in each[i : i + N]} for each in steps for i in range(0, 12, N)]
        assert all(len(distinct) == 2 for distinct in scores) and max(lags(steps)) < 4
        metrics = tiny.read_lines(tmp_path / "parts/run/metrics.jsonl")
        assert not any(row["training/off_policy/dropped_groups"] for row in metrics)


@pytest.mark.ranks
def test_unfinished_responses_go_on_in_another_layout(partial_job, tmp_path):
    common = {"trainer__save_freq": 2, "actor__router_replay__mode": "R3"}
    ranks.run(2, ranks.just_fit, partial_job("qwen3_moe", steps=2, **common))
    index = json.loads((tmp_path / "run/global_step_2/rollouts/index.json").read_text())
    stored = sum(t["progress"][0] for group in index["groups"] for t in group["trajectories"])
    ranks.run(4, ranks.just_fit, partial_job("qwen3_moe", gen_tp=2, **common))
    steps = dumps(tmp_path)
    assert_each_prompt_trained_once_at_its_full_lengths(steps)
    assert stored == sum(v < 2 for each in steps[2:] for s in each for v in s["versions"]) > 0


@pytest.mark.ranks
def test_prompts_in_flight_start_again_in_a_synchronous_run(partial_job, tmp_path):
    ranks.run(1, ranks.just_fit, partial_job(steps=2, trainer__save_freq=2))
    overrides = partial_job(trainer__v1__trainer_mode="sync", trainer__save_freq=6)
    (logged,) = ranks.run(1, ranks.just_fit, overrides)
    assert "trainer_mode has changed, so 4 prompts in flight start again" in logged
    assert_each_prompt_trained_once_at_its_full_lengths(steps := dumps(tmp_path))
    assert not any(lags(steps)[2 * 4 * N :])
    assert json.loads((tmp_path / "run/global_step_6/checkpoint.json").read_text())["format"] == 1


@pytest.mark.ranks
def test_dapos_filter_uses_up_the_data_and_drops_no_informative_group(partial_job, tmp_path):
    settings = {
        "algorithm__filter_groups": "{enable:true,metric:score}",
        "data__gen_batch_size": 12,
    }
    ranks.run(1, ranks.just_fit, overrides := partial_job(**settings))
    assert_each_prompt_trained_once_at_its_full_lengths(dumps(tmp_path))
    load_config(overrides, notices := [])
    assert any("no effect" in notice and "data.gen_batch_size" in notice for notice in notices)


FORMAT_2 = {
    "trainer__v1__trainer_mode": "colocate_async",
    "rollout__decode_steps": 1,
    "rollout__n": 2,
    "trainer__save_freq": 1,
}


@pytest.mark.ranks
def test_a_stored_checkpoint_of_format_2_goes_on_with_its_responses(job, tmp_path):
    source = ROOT / "tests/format-2"
    (tmp_path / "run").mkdir()
    (tmp_path / "run/global_step_1").symlink_to(source)
    export(source, tmp_path / "model")
    ranks.run(1, ranks.just_fit, job(tmp_path / "model", **FORMAT_2))
    tensors = load_file(source / "rollouts/tokens-00000.safetensors")
    saved = sorted(ids.tolist() for key, ids in tensors.items() if key.endswith(".ids"))
    samples = tiny.read_lines(tmp_path / "samples/2.jsonl")
    assert sorted(s["response_ids"][: s["versions"].count(0)] for s in samples) == saved
    assert any(s["versions"][-1] for s in samples)


@pytest.mark.gpu
@pytest.mark.ranks
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_responses_span_steps_on_a_gpu(family, partial_job, tmp_path):
    more = {"actor__router_replay__mode": "R3", "gen_tp": 2} if family == "qwen3_moe" else {}
    overrides = partial_job(family, tiny.GPU_SHAPE, actor__optim__lr=2e-3, **more)
    ranks.run(more.get("gen_tp", 1), ranks.just_fit, overrides, gpu=True)
    assert_each_prompt_trained_once_at_its_full_lengths(steps := dumps(tmp_path))
    assert any(len(set(sample["versions"])) > 1 for samples in steps for sample in samples)
    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    gaps = [*filter(None, (row.get("rollout/logprob_diff_mean") for row in metrics))]
    assert len(gaps) > 1 and max(gaps) < 0.05


@pytest.mark.ranks
def test_a_damaged_file_of_unfinished_responses_is_refused(partial_job, tmp_path):
    ranks.run(1, ranks.just_fit, partial_job(steps=1, trainer__save_freq=1))
    path = tmp_path / "run/global_step_1/rollouts/tokens-00000.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    run = ranks.Launched(1, partial_job())
    assert run.statuses() == [2] and f"{path} is damaged" in run.output()


@pytest.mark.ranks
def test_dropping_replaces_the_groups_that_grow_too_stale(partial_job, tmp_path):
    settings = {THRESHOLD: 2, "trainer__v1__sampler__max_off_policy_strategy": "drop"}
    ranks.run(1, ranks.just_fit, partial_job(**settings))
    steps, metrics = dumps(tmp_path), tiny.read_lines(tmp_path / "run/metrics.jsonl")
    dropped = sum(row.get("training/off_policy/dropped_groups", 0) for row in metrics)
    trained = Counter(sample["row"] for samples in steps for sample in samples)
    assert dropped > 0 and max(lags(steps)) <= 1 and set(trained.values()) == {N}
    assert 0 <= ROWS - len(trained) - dropped < 4
