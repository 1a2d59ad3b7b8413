"""What the checks find in made-up metrics, and what they leave alone."""

import json
import logging
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid3d.config import load_config
from hybrid3d.config.keys import ACTOR, ROLLOUT
from hybrid3d.config.programs import SFT, TRAINING
from hybrid3d.diagnosis.history import History
from hybrid3d.diagnosis.verdict import CHECKS, diagnose
from hybrid3d.diagnosis.watch import Watch
from hybrid3d.runs.folder import SCORINGS
from tests import tiny
from tests.diagnosis import runs
from tests.diagnosis.runs import ACCURACY, ENTROPY, EQUAL, LENGTH, RL_ARGUMENTS, SCORE

NOWHERE = Path("/no/such/run")


def findings_of(run):
    return diagnose(History(NOWHERE, runs.config_of(run.method), run.rows())).findings


def test_at_most_2_in_100_healthy_runs_get_a_finding():
    alarms = [found for run in runs.healthy(400, seed=7) if (found := findings_of(run))]
    assert len(alarms) <= 8, alarms


def test_at_least_95_in_100_broken_runs_get_the_right_finding():
    missed, each = Counter(), 30
    for name, kind, run in runs.broken(each, seed=7):
        missed[name] += kind not in [finding.kind for finding in findings_of(run)]
    assert missed.total() <= 0.05 * each * len(runs.FAULTS), missed
    assert max(missed.values()) <= 0.2 * each, missed


def rl_rows(**changes):
    """Return 40 healthy steps. A change maps a metric to its first step and its value from then."""
    random, rows = np.random.default_rng(0), [{"step": 0, ACCURACY: 0.4071}]
    for step in range(1, 41):
        row = {"step": step, SCORE: 0.34 + 0.31 * min(1, step / 25) + random.normal(0, 0.025)}
        row |= {"critic/score/min": 0, "critic/score/max": 1, EQUAL: 0.3, ENTROPY: 0.4}
        row |= {"actor/grad_norm": 0.2, "actor/pg_loss": 0.02, "actor/lr": 1e-6, LENGTH: 200}
        row |= {"timing_s/step": 21, "timing_s/reward": 0.02, "reward/left_out": 0}
        row |= {"response/truncated_ratio": 0.02, "response_length/max": 512}
        row |= {"rollout/logprob_diff_mean": 0.01, "perf/throughput": 3e4}
        if step % 4 == 0:
            row[ACCURACY] = 0.4071 + 0.165 * min(1, step / 25)
        for name, (first, value) in changes.items():
            if step >= first and (name in row or not name.startswith("val-core")):
                row[name] = value(step) if callable(value) else value
        rows.append(row)
    return rows


def sft_rows(**changes):
    rows = [{"step": 0, "val/loss": 2}]
    for step in range(1, 41):
        row = {"step": step, "train/loss": 2 - step / 40, "train/grad_norm": 1, "train/lr": 1e-5}
        row |= {"val/loss": 2 - step / 50, "timing_s/step": 2, "perf/throughput": 3e4}
        for name, (first, value) in changes.items():
            if step >= first:
                row[name] = value(step) if callable(value) else value
        rows.append(row)
    return rows


def verdict_of(rows, *arguments, folder=NOWHERE):
    if "train/loss" in rows[-1]:
        return diagnose(History(folder, load_config(arguments, program=SFT), rows))
    return diagnose(History(folder, load_config([*RL_ARGUMENTS, *arguments]), rows))


def saved(folder, *steps):
    for step in steps:
        (folder / f"global_step_{step}").mkdir(parents=True)
    return folder


@pytest.mark.parametrize("step", [20, 36, 37, 40])
def test_a_collapse_has_its_value_its_step_and_the_last_checkpoint_that_sampled_well(
    step, tmp_path
):
    folder = saved(tmp_path, 10, step - 2, step - 1)
    (found,) = verdict_of(rl_rows(**{SCORE: (step, 0.02)}), folder=folder).findings
    assert found.step == step and f"to 0.02, beginning at step {step}." in found.evidence
    assert f"trainer.resume_from_path={folder}/global_step_{step - 2}" in found.overrides
    assert f"{ACTOR}.optim.lr=3.3e-07" in found.overrides


def test_a_run_that_has_recovered_is_not_sent_back(tmp_path):
    rows = rl_rows()
    for row in rows[24:29]:
        row[SCORE] = 0.1
    (found,) = verdict_of(rows, folder=saved(tmp_path, 20, 30)).findings
    assert found.step == 24 and "recovered by step 29" in found.evidence
    assert "global_step_20" in found.advice and "resume" not in " ".join(found.overrides)


def test_the_same_fall_is_a_finding_in_a_calm_run_and_none_in_a_noisy_one():
    def kinds(noise):
        scores = np.minimum(0.5, 0.2 + np.arange(60) / 100) - 0.1 * (np.arange(60) >= 55)
        scores += np.random.default_rng(0).normal(0, noise, 60)
        rows = [{"step": i + 1, SCORE: 1000 + score} for i, score in enumerate(scores)]
        return [each.kind for each in verdict_of(rows).findings]

    assert kinds(0.005) == ["collapse"] and kinds(0.06) == []


def constant(first, value):
    return {f"critic/score/{name}": (first, value) for name in ("mean", "min", "max")}


def failing(name, count):
    return {"reward/left_out": (30, count), name: (30, count)}


CALLS = {"agent/tool_calls": (1, 2000)}
STALLED = {SCORE: (20, lambda step: 0.59 + 0.01 * (-1) ** step), ACCURACY: (20, 0.52)}
# Each case has the kind of its finding, a part of an override, and the run's rows.
CASES = [
    ("failing_reward", "on_timeout=stop", rl_rows(**failing("reward/timeouts", 1024))),
    ("failing_reward", "reward.timeout=900", rl_rows(**failing("reward/timeouts", 200))),
    ("failing_reward", "on_error=stop", rl_rows(**failing("reward/errors", 1024))),
    ("failing_reward", "retries=10", rl_rows(**failing("reward/errors", 200))),
    ("failing_reward", "on_failure=stop", rl_rows(**failing("agent/failed_episodes", 200))),
    ("failing_reward", "on_error=stop", rl_rows(**failing("reward/left_out", 1024))),
    ("not_finite", "optim.lr", rl_rows(**{"actor/pg_loss": (40, None)})),
    ("not_finite", "optim.lr", sft_rows(**{"train/loss": (40, float("nan"))})),
    ("failing_tools", "tool_timeout", rl_rows(**CALLS, **{"agent/tool_timeouts": (9, 900)})),
    ("failing_tools", "max_concurrent", rl_rows(**CALLS, **{"agent/tool_crashes": (9, 900)})),
    ("no_signal", "rollout.n=16", rl_rows(**constant(1, 0))),
    ("no_signal", "optim.lr", rl_rows(**constant(7, 0.1))),
    ("no_signal", "optim.lr", rl_rows(**constant(30, 1))),
    ("no_updates", "lr_decay_style", rl_rows(**{"actor/lr": (30, 0)})),
    ("no_updates", "lr_decay_style", sft_rows(**{"train/lr": (30, 0)})),
    ("no_updates", "resume_from_path", sft_rows(**{"train/grad_norm": (30, 0)})),
    ("collapse", "resume_from_path", rl_rows(**{SCORE: (37, 0.02)})),
    ("collapse", "optim.lr=3.3e-06", sft_rows(**{"train/loss": (30, 5)})),
    ("swings", "optim.lr", rl_rows(**{SCORE: (12, lambda step: 0.6 + 0.2 * (-1) ** step)})),
    ("gradients", "optim.lr", rl_rows(**{"actor/grad_norm": (30, 9)})),
    ("gradients", "optim.lr", sft_rows(**{"train/grad_norm": (40, 900)})),
    ("large_updates", "optim.lr", rl_rows(**{"actor/pg_clipfrac": (30, 0.4)})),
    ("kl_runaway", "kl_", rl_rows(**{"actor/kl_loss": (1, lambda step: 1.3**step / 1e3)})),
    ("entropy_collapse", "entropy_coeff", rl_rows(**STALLED, **{ENTROPY: (20, 0.03)})),
    ("entropy_explosion", "optim.lr", rl_rows(**{ENTROPY: (30, 6)})),
    ("entropy_explosion", "optim.lr", rl_rows(**{ENTROPY: (1, lambda step: 0.3 + step / 25)})),
    ("hacked_reward", "kl_", rl_rows(**{"reward/acc/mean": (1, lambda step: 0.3 - step / 150)})),
    ("engines_drift", "rollout_is", rl_rows(**{"rollout/logprob_diff_mean": (30, 0.08)})),
    ("weak_critic", "critic.optim.lr", rl_rows(**{"critic/vf_explained_var": (1, -2)})),
    ("held_out_worse", "kl_", rl_rows(**{ACCURACY: (32, 0.2113)})),
    ("held_out_worse", "total_training_steps=29", sft_rows(**{"val/loss": (30, 4.5)})),
    ("held_out_worse", "optim.lr", sft_rows(**{"val/loss": (1, 6)})),
    ("held_out_flat", "kl_", rl_rows(**{ACCURACY: (1, 0.4071)})),
    ("held_out_flat", "validation_data_dir", rl_rows(**{ACCURACY: (1, 0)})[1:]),
    ("held_out_flat", "optim.lr", sft_rows(**{"val/loss": (1, 2)})),
    ("cut_off", "length=1024", rl_rows(**{"response/truncated_ratio": (1, 0.6)})),
    ("cut_off", "overlong", rl_rows(**{"response/truncated_ratio": (30, 0.6)})),
    ("length_collapse", "kl_", rl_rows(**{LENGTH: (30, 9)})),
    ("length_explosion", "overlong", rl_rows(**{LENGTH: (30, 450)})),
    ("abandoned_tools", "kl_", rl_rows(**{"agent/tool_calls": (1, lambda s: 2000 * (s < 30))})),
    ("not_improving", "lr=3e-06", rl_rows(**{SCORE: (1, 0.3), ACCURACY: (1, 0.4071)})),
    ("not_improving", "lr=3e-05", sft_rows(**{"train/loss": (1, 2), "val/loss": (1, 2)})),
    ("held_out_unscored", "retries", rl_rows(**{"val-aux/gsm8k/unscored/count": (40, 5)})),
    ("slow_reward", "workers", rl_rows(**{"timing_s/reward": (1, 74), "timing_s/step": (1, 95)})),
    ("long_tail", "async", rl_rows(**{"rollout/tail_share": (1, 0.5), LENGTH: (1, 100)})),
    ("slow_pauses", "test_freq", rl_rows(**{"timing_s/testing": (1, 200)})),
    ("slow_pauses", "save_freq", sft_rows(**{"timing_s/save_checkpoint": (1, 200)})),
    ("slowdown", "auto", sft_rows(**{"perf/throughput": (30, 5e3), "timing_s/step": (30, 12)})),
    ("memory_leak", "save_freq", rl_rows(**{"perf/cpu_memory_used_gb": (1, lambda s: 9 * s)})),
]
TOOLS = f"{ROLLOUT}.multi_turn.function_tool_path=tools.py"
AGENT = [TOOLS, f"{ROLLOUT}.agent.default_agent_loop=tool_agent"]
PPO = ["algorithm.adv_estimator=gae", f"{ACTOR}.use_kl_loss=false"]
RL_VARIANTS = [
    [],
    [*PPO, "algorithm.use_kl_in_reward=true", f"{ROLLOUT}.max_model_len=1024"],
    [f"{ACTOR}.optim.lr=2e-5", f"{ACTOR}.entropy_coeff=0.01", f"{ACTOR}.use_kl_loss=false"],
    [f"{ACTOR}.optim.lr=1e-2", "algorithm.rollout_correction.rollout_is=sequence"],
    ["actor_rollout_ref.model.lora_rank=8", "reward.on_error=skip"],
]
SFT_VARIANTS = [[], ["optim.lr=1e-4"], ["optim.lr=1e-2"], ["model.lora_rank=8"]]


def test_each_check_has_a_case():
    assert len({kind for kind, _, _ in CASES}) == len(CHECKS)


@pytest.mark.parametrize(("kind", "part", "rows"), CASES, ids=[f"{k}-{p}" for k, p, _ in CASES])
def test_a_fault_gets_overrides_that_the_runs_command_accepts_and_acts_on(
    kind, part, rows, tmp_path
):
    folder = saved(tmp_path / 'a "run", (of é) $HOME', 4, 20)
    is_sft = "train/loss" in rows[-1]
    program, base = (SFT, []) if is_sft else (TRAINING, RL_ARGUMENTS)
    needs = AGENT * any(name.startswith("agent/") for name in rows[-1])
    needs += PPO * (kind == "weak_critic")
    for variant in SFT_VARIANTS if is_sft else RL_VARIANTS:
        findings = verdict_of(rows, *needs, *variant, folder=folder).findings
        (found,) = (each for each in findings if each.kind == kind)
        assert variant or part in " ".join(found.overrides)
        pasted = shlex.split(found.lines()[-1].partition("Add to the command: ")[2])
        before, after = [], []
        load_config([*base, *needs, *variant], before, program)
        config = load_config([*base, *needs, *variant, *pasted], after, program)
        assert pasted and set(after) <= set(before)
        if start := config.trainer.resume_from_path:
            assert Path(start).is_dir()


def test_a_judge_that_is_down_is_not_blamed_on_the_model():
    rows = rl_rows(**{"reward/errors": (30, 1024)}, **constant(30, 0))
    assert [each.kind for each in verdict_of(rows).findings] == ["failing_reward"]


def test_a_task_that_has_been_learned_is_no_finding():
    def score(step):
        return min(1, 0.2 + step / 25)

    changes = {SCORE: (1, score), ACCURACY: (1, score), EQUAL: (20, 1), ENTROPY: (20, 0.01)}
    assert not verdict_of(rl_rows(**changes)).findings


def test_under_the_group_filter_only_the_held_out_score_says_whether_a_run_improves():
    filtered = "algorithm.filter_groups={enable:true,metric:score}"
    assert not verdict_of(rl_rows(**{SCORE: (1, 0.5)}), filtered).findings
    (found,) = verdict_of(rl_rows(**{ACCURACY: (1, 0.4071), SCORE: (1, 0.5)}), filtered).findings
    assert (found.kind, found.metric) == ("not_improving", ACCURACY)


def test_one_source_that_is_forgotten_is_found_among_many():
    rows = rl_rows()
    for row in (row for row in rows if ACCURACY in row):
        row |= {f"val-core/{index}/acc/mean@1": row[ACCURACY] for index in range(14)}
        row["val-core/code/acc/mean@1"] = 0.6123 if row["step"] < 30 else 0.2123
    (found,) = verdict_of(rows).findings
    assert "held-out acc of code fell from 0.612 to 0.212" in found.evidence


def test_few_held_out_answers_or_a_new_way_of_scoring_explain_a_lower_score(tmp_path):
    def kinds(high, low):
        rows = rl_rows(**{ACCURACY: (1, lambda step: high if step < 40 else low)})
        del rows[0]
        return [each.kind for each in verdict_of(rows, folder=tmp_path).findings]

    assert kinds(17 / 30, 11 / 30) == [] and kinds(747 / 1319, 484 / 1319) == ["held_out_worse"]
    (tmp_path / SCORINGS).write_text(json.dumps({step: step // 40 for step in range(4, 41, 4)}))
    assert kinds(747 / 1319, 484 / 1319) == []


def test_a_lower_rate_is_a_third_of_the_highest_that_the_schedule_had_reached():
    def override(rate):
        rows = sft_rows(**{"train/loss": (36, 5), "train/lr": (1, rate)})
        (found,) = verdict_of(rows).findings
        return found.overrides[-1]

    assert override(lambda step: 1e-5 * 0.9 ** (step - 1)) == "optim.lr=3.3e-06"
    assert override(lambda step: 1e-5 * step / 120) == "optim.lr=1e-06"


@pytest.mark.parametrize("right", [(557, 830, 927, 290, 307, 292), (380, 629, 704, 417, 204, 200)])
def test_a_steep_rise_and_fall_over_few_validations_does_not_pass_for_noise(right):
    rows = [{name: row[name] for name in row if name != ACCURACY} for row in rl_rows()]
    for row, count in zip(rows[::8], right, strict=True):
        row[ACCURACY] = count / 1319
    assert [each.kind for each in verdict_of(rows).findings] == ["held_out_worse"]


def test_a_run_is_sent_back_to_before_its_first_nan_in_any_metric(tmp_path):
    rows = rl_rows(**{"actor/grad_norm": (15, None), "actor/pg_loss": (30, None)})
    (found,) = verdict_of(rows, folder=saved(tmp_path, 10, 20)).findings
    assert found.step == 15 and "global_step_10" in found.advice


def test_a_held_out_loss_that_was_nan_from_the_start_is_not_blamed_on_the_learning_rate():
    (found,) = verdict_of(sft_rows(**{"val/loss": (1, None)})[1:]).findings
    assert "held-out rows" in found.advice and not found.overrides


def test_a_run_whose_metrics_begin_at_a_checkpoint_is_described_by_the_steps_that_it_has():
    rows = [{"step": step, SCORE: 0.5} for step in range(101, 141)]
    (found,) = verdict_of(rows).findings
    assert "in the first third of steps 101 to 140" in found.evidence


def test_a_fault_that_began_at_step_0_comes_first():
    rows = rl_rows(**{ACCURACY: (1, 0.4071), ENTROPY: (30, 6)})
    assert [each.step for each in verdict_of(rows).findings] == [0, 30]


def test_a_learning_rate_that_is_set_to_0_is_not_blamed_on_its_schedule():
    (found,) = verdict_of(rl_rows(**{"actor/lr": (1, 0)}), f"{ACTOR}.optim.lr=0").findings
    assert found.advice == "The config sets it to 0."


def test_the_advice_against_preemptions_never_shrinks_the_kv_cache():
    def overrides(*settings):
        slower = {"perf/throughput": (30, 5e3), "timing_s/step": (30, 120)}
        rows = rl_rows(**slower, **{"rollout/preemptions": (30, 50)})
        (found,) = verdict_of(rows, *(f"{ROLLOUT}.{each}" for each in settings)).findings
        load_config([*RL_ARGUMENTS, *found.overrides])
        return [each.removeprefix(f"{ROLLOUT}.") for each in found.overrides]

    assert overrides("gpu_memory_utilization=0.5") == ["gpu_memory_utilization=0.6"]
    assert overrides("gpu_memory_utilization=0.95", "max_num_seqs=256") == ["max_num_seqs=128"]
    assert overrides("gpu_memory_utilization=0.95") == []


def test_a_run_that_leaks_memory_is_not_told_to_save_less_often():
    leak = {"perf/cpu_memory_used_gb": (1, lambda step: 9 * step)}
    (found,) = verdict_of(rl_rows(**leak, **{"timing_s/save_checkpoint": (1, 1)})).findings
    assert found.kind == "memory_leak" and not found.overrides


def test_a_check_is_explained_only_by_kinds_of_finding_that_exist():
    causes = {kind for check in CHECKS for kind in check.explained_by}
    assert causes <= {kind for kind, _, _ in CASES}


def test_without_a_finding_the_verdict_says_what_it_could_not_check():
    text = "\n".join(verdict_of(rl_rows()[:4]).lines())
    assert "Nothing looks wrong in the" in text and "Checked for: responses without a score" in text
    assert "Not checked for no improvement: it takes 15 steps." in text
    assert "entropy" not in "\n".join(verdict_of(sft_rows()).lines())


def test_training_tells_of_a_fault_once_when_it_appears_and_again_if_it_comes_back(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("hybrid3d"), "propagate", True)
    watch, told = Watch(tmp_path, load_config(RL_ARGUMENTS), total_steps=80), []
    rows = [{"step": step, SCORE: min(0.6, step / 25)} for step in range(1, 81)]
    for row in rows[19:24] + rows[59:]:
        row[SCORE] = 0
    for step in range(1, 81):
        tiny.write_rows(tmp_path / "metrics.jsonl", rows[:step])
        caplog.clear()
        watch.look(step)
        told += [(step, message.partition(".")[0]) for message in caplog.messages]
    assert told == [(20, "Training has collapsed"), (60, "Training has collapsed")]


NAMES = sorted({name for _, _, rows in CASES for name in rows[-1]} - {"step"})
VALUES = st.sampled_from([None, 0, 0, 1, 0.5, -3, 1e30, float("inf"), "text"]) | st.floats(0, 1)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(NAMES), st.lists(VALUES, max_size=40), min_size=3))
def test_any_metrics_get_a_verdict(columns):
    rows = [{"step": step} for step in range(41)]
    for name, values in columns.items():
        for row, value in zip(rows[::-1], values, strict=False):
            row[name] = value
    verdict = diagnose(History(NOWHERE, runs.config_of("rl"), rows))
    assert verdict.lines() and verdict.checked + verdict.unchecked
