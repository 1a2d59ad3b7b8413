"""A run that has stopped training does not end with status 0, even when it is started again."""

import math
from functools import partial

import pytest

from hybrid3d.batch.trajectory import Reward
from hybrid3d.config import load_config
from hybrid3d.errors import StepError
from hybrid3d.ppo.trainer import worth_training
from hybrid3d.rollout.filtering import FilterWatch
from hybrid3d.runs.folder import checkpoints
from tests import ranks, tiny
from tests.checkpoints import assert_same_end
from tests.runs.faults import overflowing

JUDGE = """
import os, pathlib, zlib
def compute_score(solution_str, **_):
    if "SCORE" in os.environ and pathlib.Path(os.environ["ONCE"]).exists():
        return float(os.environ["SCORE"])
    return zlib.crc32(solution_str.encode()) / 2**32
"""


@pytest.fixture
def judged(models, job, tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE)
    return partial(job, models("llama"), custom_reward_function__path=tmp_path / "judge.py")


@pytest.mark.ranks
def test_a_judge_that_is_down_from_step_2_of_3_fails_the_run_until_it_is_back(judged, tmp_path):
    overrides = judged(steps=3, trainer__save_freq=1)
    for _ in range(2):  # A launcher starts a failed job again.
        run = ranks.Launched(1, overrides, SCORE="nan", ONCE=str(tmp_path / "samples/1.jsonl"))
        assert run.statuses() == [1] and "finite score from step 2 on" in run.output()
        assert [*checkpoints(tmp_path / "run")] == [1]
    ranks.Launched(1, overrides).succeeds()
    ranks.Launched(1, [*overrides, f"trainer.default_local_dir={tmp_path}/whole"]).succeeds()
    assert_same_end(tmp_path / "run", tmp_path / "whole", step=3)


@pytest.mark.ranks
@pytest.mark.parametrize(("once", "saved"), [("judge.py", []), ("samples/1.jsonl", [1])])
def test_the_filter_under_a_constant_reward_fails_the_run(once, saved, judged, tmp_path):
    overrides = judged(steps=9, algorithm__filter_groups__enable=True, trainer__total_epochs=1)
    run = ranks.Launched(1, overrides, SCORE="1", ONCE=str(tmp_path / once))
    assert run.statuses() == [1] and "the reward may be constant" in run.output()
    assert [*checkpoints(tmp_path / "run")] == saved


@pytest.mark.ranks
def test_a_run_without_one_finite_gradient_fails_and_is_not_saved(models, job, tmp_path):
    run = ranks.Launched(
        1, job(models("llama"), trainer__save_freq="null"), partial(overflowing, (1, 2))
    )
    assert run.statuses() == [1] and "nothing has been trained" in run.output()
    assert not checkpoints(tmp_path / "run")


def groups_scoring(score, count=4, **fields):
    reward = Reward(score, **fields)
    return [[tiny.trajectory(n, [1], [2], reward=reward) for _ in range(2)] for n in range(count)]


def watch_after(*rounds, prompts=40, settings=()):
    """Each round is the groups' score, and how many of the four are kept."""
    config = load_config(["algorithm.filter_groups.enable=true", *settings])
    watch = FilterWatch(config.algorithm.filter_groups, prompts)
    for score, kept in rounds:
        watch.after_round(groups_scoring(score), kept)
    return watch


def test_the_filter_gives_up_after_a_whole_epoch_in_vain_unless_it_has_a_limit():
    with pytest.raises(StepError, match="dropped 60 groups in a row"):
        watch_after(*[(1, 0)] * 14, (1, 1), *[(1, 0)] * 99, prompts=60)
    with pytest.raises(StepError, match="dropped 40 groups in a row"):
        watch_after(*[(1, 0)] * 99, prompts=4)
    limited = watch_after(
        *[(1, 0)] * 99, settings=["algorithm.filter_groups.max_num_gen_batches=200"]
    )
    with pytest.raises(StepError, match="dropped 396 groups in a row"):
        limited.at_the_end_of_the_prompts(5)


def test_the_filter_tells_a_judge_that_is_down_from_prompts_that_merely_run_out():
    with pytest.raises(StepError, match="finite score in the last 3 rounds"):
        watch_after((1, 1), *[(math.nan, 0)] * 3)
    with pytest.raises(StepError, match="finite score in the last 1 rounds"):
        watch_after((math.nan, 0)).at_the_end_of_the_prompts(5)
    hard_task = watch_after(*[(0, 0)] * 8)
    hard_task.after_step(rounds=4)
    hard_task.at_the_end_of_the_prompts(5)
    with pytest.raises(StepError, match="nothing has been trained"):
        watch_after((1, 1)).at_the_end_of_the_prompts(0)


def test_a_step_whose_scores_all_stand_in_for_timeouts_is_not_trained_on():
    config = load_config(["reward.on_timeout=zero"])
    (late,) = groups_scoring(0.0, count=1, timed_out=True)
    (scored,) = groups_scoring(1.0, count=1)
    assert worth_training(late, config) == []
    assert worth_training(late + scored, config) == [0, 1, 2, 3]
