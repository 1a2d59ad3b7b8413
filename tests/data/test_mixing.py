"""Files get their shares, solved prompts are drawn less often, and both resume exactly."""

import json
import math
import signal
from collections import Counter
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid3d.batch.trajectory import Reward
from hybrid3d.chat.files import actors_chat_format
from hybrid3d.config import load_config
from hybrid3d.config.contradictions import contradictions
from hybrid3d.config.programs import SFT
from hybrid3d.data.feed import PromptFeed
from hybrid3d.data.order import Order, Position
from hybrid3d.data.shares import next_turns
from hybrid3d.errors import InputError
from hybrid3d.rollout.solved import SolvedWatch
from hybrid3d.runs.folder import read_metrics
from tests import ranks, tiny

WEIGHTS = st.lists(st.integers(0, 1000).map(lambda n: n / 100), min_size=1, max_size=7).filter(any)


def order(sizes, *more):
    names = ",".join(f"{number}.jsonl" for number in range(len(sizes)))
    base = [f"data.train_files=[{names}]", "data.train_batch_size=4", "trainer.total_epochs=100"]
    config = load_config([*base, *more])
    files = np.repeat(np.arange(len(sizes)), sizes) if config.data.train_weights else None
    return Order(config, sum(sizes), 0, files)


def draws(order, steps):
    return [place for _ in range(steps) for place in order.draw().tolist()]


def resumed(before, step, sizes, *more):
    after = order(sizes, *more)
    assert after.resume(Position(**json.loads(json.dumps(before.position.model_dump()))), step)
    return after


@given(WEIGHTS, st.integers(0, 200))
def test_each_file_is_always_less_than_a_prompt_from_its_share(weights, cut):
    turns = next_turns(weights, [0] * len(weights), 200)
    exact = [Fraction(str(weight)) for weight in weights]
    for file, weight in enumerate(exact):
        counts = accumulate(turn == file for turn in turns)
        assert all(abs(count - n * weight / sum(exact)) < 1 for n, count in enumerate(counts, 1))
    taken = [turns[:cut].count(file) for file in range(len(weights))]
    assert next_turns(weights, taken, 200 - cut) == turns[cut:]


def test_each_file_repeats_no_row_before_it_has_given_all_and_one_of_weight_0_gives_none():
    mixed = order([3, 30, 5], "data.train_weights=[0.75,0.25,0]")
    assert mixed.total_steps == order([3, 30, 5]).total_steps
    drawn = draws(mixed, 60)
    assert all(sum(p < 3 for p in drawn[at : at + 4]) == 3 for at in range(0, 240, 4))
    for rows in range(3), range(3, 33):
        own = np.array([place for place in drawn if place in rows]).reshape(-1, len(rows))
        assert (np.sort(own) == rows).all() and (own != own[0]).any()


def test_without_the_keys_the_order_is_that_of_earlier_releases():
    expected = []
    for epoch in range(2):
        expected += np.random.default_rng([1, epoch]).permutation(14)[:12].tolist()
    assert draws(order([4, 10]), 6) == expected


@pytest.mark.parametrize(("given", "share"), [("true", 0.25), ("0.9", 0.1), ("0.5", 0.5)])
def test_a_solved_prompt_keeps_its_share_of_turns_until_it_is_missed(given, share):
    mixed = order([8, 8], "data.train_weights=[1,1]", f"data.skip_solved={given}")
    mixed.note_solved(dict.fromkeys([0, 1, 2, *range(8, 16)], True))
    counts = Counter(draws(mixed, 200))
    assert sum(counts[place] for place in range(8)) == 400, "skipping changes no file's share"
    assert all(abs(counts[place] - share * counts[7]) <= 1.5 for place in range(3))
    mixed.note_solved({0: False})
    counts = Counter(draws(mixed, 100))
    assert abs(counts[0] - counts[7]) <= 2


@settings(max_examples=30)
@given(st.booleans(), st.booleans(), st.integers(0, 30), st.randoms(use_true_random=False))
def test_a_resumed_order_draws_what_the_unbroken_one_does(weighted, shuffle, step, rng):
    keys = ["data.skip_solved=true", f"data.shuffle={shuffle}"]
    keys += ["data.train_weights=[0.2,0.7,0.1]"] if weighted else []
    verdicts = [[rng.random() < 0.6 for _ in range(4)] for _ in range(40)]

    def train(order, steps):
        batches = []
        for solved in verdicts[steps]:
            batches.append(order.draw().tolist())
            order.note_solved(dict(zip(batches[-1], solved, strict=True)))
        return batches

    whole, first = order([2, 9, 7], *keys), order([2, 9, 7], *keys)
    begun = train(first, slice(step))
    rest = train(resumed(first, step, [2, 9, 7], *keys), slice(step, None))
    assert begun + rest == train(whole, slice(None))


def test_the_keys_may_change_when_a_run_resumes():
    sizes, plain = [40, 40], order([40, 40])
    draws(plain, 3)
    skipping = resumed(plain, 3, sizes, "data.skip_solved=true")
    assert draws(skipping, 5) == draws(plain, 5)
    even = resumed(skipping, 8, sizes, "data.train_weights=[1,1]")
    before = draws(even, 5)
    uneven = resumed(even, 13, sizes, "data.train_weights=[3,1]")
    after = draws(uneven, 5)
    assert [sum(place < 40 for place in drawn) for drawn in (before, after)] == [10, 15]
    assert len({*before, *after}) == 40, "each file goes on where it was"
    assert resumed(uneven, 18, sizes).position.mix is None


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.train_weights=[1]", "one for each of the 2"),
        ("data.train_weights=[0,0]", "are all 0"),
        ("data.train_weights=[1,-1]", "data.train_weights"),
        ("data.skip_solved=1", "from 0 to 0.99"),
    ],
)
def test_weights_and_shares_that_cannot_hold_are_refused(setting, message):
    try:
        problems = contradictions(load_config(["data.train_files=[a,b]", setting]))
    except InputError as error:
        problems = [str(error)]
    assert message in "".join(problems)


def test_a_weighted_file_with_no_rows_left_is_refused():
    with pytest.raises(InputError, match=r"gives 1\.jsonl a share, but none of its rows is left"):
        order([5, 0], "data.train_weights=[1,1]")


@pytest.mark.parametrize(
    ("rewards", "solved"),
    [
        ([Reward(0.4, {"acc": True}), Reward(0.9, {"acc": True})], True),
        ([Reward(1, {}, 1)] * 2, True),
        ([Reward(1, {"acc": 1.0}), Reward(0, {"acc": 0.0})], False),
        ([Reward(1, {"acc": False}, 1)] * 2, False),
        ([Reward(7, {"acc": 7}), Reward(9, {"acc": 9})], False),
        ([Reward(1, {"acc": 1}), Reward(math.nan, timed_out=True)], False),
    ],
)
def test_a_group_is_solved_only_if_every_response_is_right(rewards, solved):
    group = [tiny.trajectory(0, [1], [1], reward=reward) for reward in rewards]
    for each in group:
        each.prompt = each.prompt._replace(place=5)
    given_by_a_program = tiny.trajectory(1, [1], [1], reward=rewards[0])
    noted = {}
    watch = SolvedWatch(load_config(["data.skip_solved=true"]), noted.update)
    watch.after_scoring([*group, given_by_a_program])
    assert noted == {5: solved}


def test_sft_draws_by_weight_too(models, tmp_path):
    model = models("llama")
    overrides = tiny.sft_overrides(model, tmp_path, 12)
    rows = tiny.read_lines(tmp_path / "sft.jsonl")
    few = tiny.write_rows(tmp_path / "few.jsonl", rows[:2])
    overrides += [f"data.train_files=[{tmp_path / 'sft.jsonl'},{few}]", "data.train_weights=[1,3]"]
    config = load_config(overrides, program=SFT)
    feed = PromptFeed(config, actors_chat_format(model, config), 101, ranks.ALONE)
    batches = list(iter(feed.draw, []))
    assert [sum("few" in row.where for row in batch) for batch in batches[:3]] == [3, 3, 3]


REWARD = """
def compute_score(solution_str, row):
    return float(row["easy"] or len(solution_str) % 2)
"""


def kill_in_step_8(rank):
    from hybrid3d.session import Session

    def kill(session, *_):
        if session.step == 7:
            signal.raise_signal(signal.SIGKILL)

    ranks.before(Session, "finish_step", kill)


@pytest.mark.ranks
def test_solved_prompts_come_less_often_under_partial_rollouts_and_a_resume(models, job, tmp_path):
    rows = [tiny.row(f"row {n}", easy=n % 2) for n in range(16)]
    (tmp_path / "reward.py").write_text(REWARD)
    for steps in 8, 16:
        overrides = job(
            models("llama"),
            data__train_files=tiny.write_rows(tmp_path / "rows.jsonl", rows),
            data__skip_solved=True,
            custom_reward_function__path=tmp_path / "reward.py",
            trainer="{total_epochs:20,save_freq:8,v1:{trainer_mode:colocate_async}}",
            steps=steps,
        )
        ranks.run(1, ranks.just_fit, overrides)
    dumps = [tiny.read_lines(tmp_path / f"samples/{step}.jsonl") for step in range(9, 17)]
    by_ease = Counter(line["row"] % 2 for dump in dumps for line in dump)
    assert 0 < by_ease[1] < by_ease[0] / 2


@pytest.mark.ranks
@pytest.mark.parametrize("filters", [False, True], ids=["GRPO", "DAPO's filter"])
def test_a_killed_run_resumes_with_the_prompts_of_the_unbroken_one(filters, models, job, tmp_path):
    files = []
    for source, size in ("small", 4), ("large", 8):
        rows = [tiny.row(f"{source} {n}", source=source, easy=n % 2) for n in range(size)]
        files.append(str(tiny.write_rows(tmp_path / f"{source}.jsonl", rows)))
    (tmp_path / "reward.py").write_text(REWARD)

    def run(name, fault=None):
        overrides = job(
            models("llama"),
            data=f"{{train_files:[{','.join(files)}],train_weights:[1,3],skip_solved:true}}",
            custom_reward_function__path=tmp_path / "reward.py",
            algorithm__filter_groups=f"{{enable:{filters},metric:acc}}",
            trainer=f"{{total_epochs:20,save_freq:5,default_local_dir:{tmp_path / name}}}",
            trainer__rollout_data_dir=tmp_path / name / "dumps",
            steps=12,
        )
        return ranks.Launched(1 if filters else 2, overrides, fault)

    def dumps(name):
        return [tiny.read_lines(tmp_path / name / f"dumps/{step}.jsonl") for step in range(1, 13)]

    run("whole").succeeds()
    assert set(run("parts", kill_in_step_8).statuses()) == {-signal.SIGKILL}
    assert "global_step_5" in run("parts").succeeds()
    assert dumps("parts") == dumps("whole")

    metrics = read_metrics(tmp_path / "whole")
    assert metrics[-1]["data/solved_ratio"] >= 0.5
    if filters:
        return
    later = Counter(line["row"] % 2 for dump in dumps("whole")[3:] for line in dump)
    assert 0 < later[1] < later[0] / 2, "easy prompts come less often, but still come"
    for dump, row in zip(dumps("whole"), metrics, strict=True):
        for source, prompts in ("small", 1), ("large", 3):
            own = [line for line in dump if line["data_source"] == source]
            scores = np.reshape([line["score"] for line in own], (prompts, 4))
            assert {
                k.split("/", 2)[2]: v for k, v in row.items() if f"source/{source}/" in k
            } == pytest.approx(
                {
                    "prompts": prompts,
                    "reward/mean": scores.mean(),
                    "response_length/mean": np.mean([len(line["response_ids"]) for line in own]),
                    "zero_variance_groups": np.mean(scores.std(axis=1) == 0),
                }
            )
