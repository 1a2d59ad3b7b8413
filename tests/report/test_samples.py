"""Which samples a run keeps, and which of them the page gets."""

import json
from itertools import pairwise
from math import nan

import pytest

from hybrid3d import masking
from hybrid3d.batch.trajectory import Reward
from hybrid3d.batch.turn import Tokens
from hybrid3d.commands.report.run import Run
from hybrid3d.commands.report.samples import pick_samples
from hybrid3d.monitor import kept_samples
from hybrid3d.monitor.dumps import dump
from hybrid3d.monitor.excerpts import STEP_BYTES, as_json, cut, cut_response, numbered
from hybrid3d.monitor.kept_samples import SampleKeeper, kept_files
from hybrid3d.monitor.selection import spread
from tests import tiny
from tests.ranks import ALONE
from tests.report.runs import write_metrics, write_run


def decode(ids):
    return " ".join(map(str, ids))


def responses(groups, n=4, text="an answer"):
    """Each prompt is its group's number, and each score is 0."""
    return [
        tiny.trajectory(group, [group], [1, 2], reward=Reward(0.0), text=text)
        for group in range(groups)
        for _ in range(n)
    ]


def give_source(trajectories, source):
    for each in trajectories:
        each.prompt = each.prompt._replace(data_source=source)


def run_that_dumps(folder, steps):
    rows = [{"step": step} for step in range(1, steps + 1)]
    (folder / "dumps").mkdir()
    return Run.read(write_metrics(folder, rows, f"trainer.rollout_data_dir={folder / 'dumps'}"))


def keeper_in(folder):
    return SampleKeeper(folder, "training", decode, ALONE)


@pytest.mark.parametrize("written_as", ["dump", "kept samples"])
def test_a_step_shows_its_extremes_and_a_rare_source_and_counts_the_rest(written_as, tmp_path):
    step = responses(128, text="long " * 400)
    step[4 * 37 + 2].reward = Reward(1.0)
    step[4 * 53 + 1].reward = Reward(-1.0)
    step[4 * 71 + 3].reward = Reward(nan, error="the judge is down")
    longest = step[4 * 11 + 1]
    longest.set_tokens(Tokens.joined([longest.tokens, step[0].tokens]))
    give_source(step[4 * 91 : 4 * 92], "rare")
    run = run_that_dumps(tmp_path, 1)
    if written_as == "dump":
        dump(tmp_path / "dumps", 1, step, decode, ALONE)
    else:
        keeper_in(tmp_path).keep(1, step)

    (shown,) = pick_samples(run, 50_000).steps
    assert {group["input"]: group["why"] for group in shown["groups"]} == {
        "37": ["highest score"],
        "53": ["lowest score"],
        "71": ["a response failed"],
        "11": ["longest response"],
        "91": ["best of its source"],
    }
    assert [each["score"] for each in shown["groups"][0]["responses"]] == [0, 0, 1, 0]
    assert shown["groups"][2]["responses"][3]["failure"] == "the judge is down"
    assert shown["groups_by_source"] == {"": 127, "rare": 1}
    assert shown["total_responses"] == 512


def test_large_dumps_give_whole_groups_of_spread_and_wanted_steps_within_the_budget(tmp_path):
    run = Run.read(write_run(tmp_path / "run", steps=150, groups=20))
    samples = pick_samples(run, 100_000, wanted_steps=[77])
    assert 90_000 < len(as_json(samples.steps)) <= 100_000
    assert samples.steps_found == {"training": 150, "validation": 0}
    steps = sorted(each["step"] for each in samples.steps)
    assert {1, 77, 150} <= set(steps)
    assert max(later - earlier for earlier, later in pairwise(steps)) <= 10
    for each in samples.steps:
        assert {len(group["responses"]) for group in each["groups"]} == {3}
        assert each["groups"][0]["responses"][-1]["score"] == 19.5


def test_samples_begin_at_the_latest_step_of_this_run(tmp_path):
    run = run_that_dumps(tmp_path, 100)
    for step in range(99, 103):
        line = {"uid": "a", "output": "x", "turns": 3}  # The reward has returned `turns`.
        tiny.write_rows(tmp_path / f"dumps/{step}.jsonl", [line] * 8)
    steps = pick_samples(run, 10**6).steps
    assert [each["step"] for each in steps] == [100, 99]
    assert steps[0]["groups"][0]["responses"][0]["components"] == {"turns": 3}


@pytest.mark.parametrize("count", [0, 1, 2, 3, 100])
def test_spreading_yields_each_index_once(count):
    assert sorted(spread(count)) == list(range(count))


def test_a_text_that_is_cut_twice_counts_all_that_is_left_out():
    twice = cut(cut("a" * 50_000 + "z" * 50_000), 200)
    assert twice == f"{'a' * 100}\n[99,800 characters are left out]\n{'z' * 100}"


def test_a_long_episode_keeps_its_first_and_last_turns():
    turns = numbered([{"role": "assistant", "content": "x"}] * 500)
    kept = cut_response({"turns": turns, "failure": None}, 200)["turns"]
    assert [turn["number"] for turn in kept] == [1, 2, 499, 500]


@pytest.mark.parametrize(("sources", "all_fit"), [(15, True), (300, False)])
def test_a_kept_step_is_bounded_and_its_groups_stay_whole(sources, all_fit, tmp_path):
    step = responses(300, n=8, text="long " * 10_000)
    for each in step:
        give_source([each], f"source {each.group % sources}")
    keeper_in(tmp_path).keep(1, step)
    kept = json.loads(kept_files(tmp_path, "training")[1].read_text())
    assert len(as_json(kept["groups"])) <= STEP_BYTES
    assert {len(group["responses"]) for group in kept["groups"]} == {8}
    assert len(kept["groups_by_source"]) == sources
    assert (len({group["source"] for group in kept["groups"]}) == sources) == all_fit


def test_a_long_run_thins_its_old_steps_evenly_even_across_a_resume(tmp_path, monkeypatch):
    step = responses(8)
    keeper_in(tmp_path).keep(1, step)
    size = kept_files(tmp_path, "training")[1].stat().st_size
    monkeypatch.setattr(kept_samples, "RUN_BYTES", 40 * size)
    for steps in range(2, 100), range(100, 181):
        keeper = keeper_in(tmp_path)
        for number in steps:
            keeper.keep(number, step)
    assert sorted(kept_files(tmp_path, "training")) == [1, *range(16, 161, 8), *range(161, 181)]


def test_a_secret_is_masked_before_its_text_is_cut(tmp_path, monkeypatch):
    secret = "sk-" + "0123456789" * 4
    monkeypatch.setattr(masking, "_replacements", {})
    masking.add_secret(secret)
    (response,) = responses(1, n=1, text="x" * 6390 + secret + "x" * 20_000)
    response.prompt = response.prompt._replace(ground_truth={"key": secret}, data_source=secret)
    response.reward = Reward(nan, {secret: 1}, error=f"refused {secret}")
    SampleKeeper(tmp_path, "training", lambda _: secret, ALONE).keep(1, [response])
    text = kept_files(tmp_path, "training")[1].read_text()
    assert "refused ???" in text
    assert "sk-0" not in text


def test_samples_that_cannot_be_written_give_one_warning(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(kept_samples.log, "warning", warnings.append)
    (tmp_path / "kept_samples").write_text("in the way")
    keeper = keeper_in(tmp_path)
    for step in 1, 2:
        keeper.keep(step, responses(2))
    assert warnings == [f"cannot keep samples in {tmp_path / 'kept_samples'}: File exists"]
