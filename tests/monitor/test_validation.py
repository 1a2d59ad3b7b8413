"""Validation counts a response without a score as wrong, whatever the cause."""

import math

import pytest

from hybrid3d.batch.trajectory import EpisodeFacts, Reward
from hybrid3d.monitor.dumps import without_nan
from hybrid3d.monitor.validation import validation_metrics
from hybrid3d.runs.folder import held_out_score
from tests import tiny

RIGHT = {"reward": Reward(1.0, {"acc": 1, "pred": "a", "format": 1})}
WRONG = {"reward": Reward(0.0, {"acc": 0, "pred": "b", "format": 1})}
CRASHED = EpisodeFacts(0, {}, failure="it raised")
FAILURES = {
    "NaN": {"reward": Reward(math.nan, {"acc": math.nan})},
    "NaN beside a right answer": {"reward": Reward(math.nan, {"acc": 1, "pred": "a"})},
    "infinity": {"reward": Reward(math.inf, {"acc": math.inf})},
    "a skipped timeout": {"reward": Reward(math.nan, timed_out=True)},
    "a timeout scored 0": {"reward": Reward(0.0, timed_out=True)},
    "a skipped error": {"reward": Reward(math.nan, error="503")},
    "an error beside a reward model": {"reward": Reward(7.0, parts={"rm_score": 7}, error="503")},
    "a skipped episode": {"reward": Reward(math.nan), "episode": CRASHED},
    "an episode scored 0": {"reward": Reward(0.0), "episode": CRASHED},
}


def metrics_of(responses, n=1):
    made = [tiny.trajectory(i // n, [1], [1], **fields) for i, fields in enumerate(responses)]
    for each in made:
        each.prompt = each.prompt._replace(data_source="s")
    return validation_metrics(made, n)


@pytest.mark.parametrize("n", [1, 4])
@pytest.mark.parametrize("kind", FAILURES)
def test_two_right_two_wrong_and_four_failed_are_a_quarter_in_every_metric(kind, n):
    failed = FAILURES[kind]
    metrics = metrics_of([RIGHT, WRONG, failed, failed] * 2, n)
    assert metrics[f"val-core/s/acc/mean@{n}"] == metrics[f"val-aux/s/reward/mean@{n}"] == 0.25
    assert metrics[f"val-aux/s/format/mean@{n}"] == 0.5
    assert metrics["val-aux/s/unscored/count"] == 4

    wrong = [{"reward": Reward(0.0, {"acc": 0, "pred": pred, "format": 0})} for pred in "cd"]
    as_if_wrong = metrics_of([RIGHT, WRONG, *wrong] * 2, n)
    assert metrics.items() >= as_if_wrong.items()


@pytest.mark.parametrize("kind", FAILURES)
def test_failing_never_beats_being_wrong_when_rewards_are_negative(kind):
    def score(responses):
        return held_out_score(without_nan(metrics_of(responses)))

    right = {"reward": Reward(1.0)}
    wrong = {"reward": Reward(-1.0)}
    assert score([right, wrong, FAILURES[kind], FAILURES[kind]]) == -0.5
    assert score([FAILURES[kind]] * 4) is None, "so that step is never the best"


@pytest.mark.parametrize("details", [{"acc": None}, {"acc": math.nan}, {}])
def test_a_scored_response_without_acc_is_not_dropped_from_it(details):
    assert metrics_of([RIGHT, {"reward": Reward(0.0, details)}])["val-core/s/acc/mean@1"] == 0.5
