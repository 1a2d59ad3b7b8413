"""A reward that fails is retried, and then `reward.on_error` applies."""

import json
import math
import os
import threading
import zlib
from collections import Counter
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hybrid3d.config import load_config
from hybrid3d.errors import RunError, StepError
from hybrid3d.rewards.pool import RewardPool
from hybrid3d.rewards.scoring import Scorer
from hybrid3d.workers import calls
from tests import ranks, tiny
from tests.commands import command
from tests.rewards.pools import pool, response, score_all, write


@pytest.fixture(autouse=True)
def short_back_off(monkeypatch):
    monkeypatch.setattr(calls, "FIRST_BACK_OFF_S", 0.001)


# A response such as "raise 2" fails in that way in its first two attempts, and then scores 1.
FLAKY = """
    import asyncio, os, pathlib

    def plain(solution_str, **_):
        how, times = solution_str.split()
        with pathlib.Path(__file__).with_name(solution_str).open("a") as attempts:
            attempt = attempts.tell()
            attempts.write(".")
        if attempt >= int(times):
            return 1
        if how == "raise":
            raise ConnectionError("503")
        if how == "die":
            os._exit(1)

    async def awaited(solution_str, **_):
        await asyncio.sleep(0.05)
        return plain(solution_str)

    def batch(solution_strs, **_):
        return [plain(text) for text in solution_strs]
"""


def scores(folder, form, texts, *settings):
    """Return the rewards that a `Scorer` gives to these responses."""
    config = load_config(
        [
            f"custom_reward_function.path={write(folder, FLAKY)}",
            f"custom_reward_function.name={form}",
            f"reward_model.reward_manager={'batch' if form == 'batch' else 'naive'}",
            "reward.num_workers=1",
            *settings,
        ]
    )
    responses = [tiny.trajectory(i, [1], [1], text=text) for i, text in enumerate(texts)]
    with closing(RewardPool(config, 1)) as rewards:
        scorer = Scorer(config, rewards, None, lambda _: None, ranks.ALONE)
        scorer.begin(responses)
        scorer.finish(responses)
    return [each.reward for each in responses]


@pytest.mark.parametrize("form", ["plain", "awaited", "batch"])
def test_by_default_a_call_that_raises_returns_none_or_dies_is_made_again(form, tmp_path):
    rewards = scores(tmp_path, form, ["raise 2", "none 1", "die 1", "fine 0"])
    assert [(each.score, each.error) for each in rewards] == [(1, None)] * 4


@pytest.mark.parametrize("form", ["plain", "awaited"])
@pytest.mark.parametrize(("policy", "stand_in"), [("skip", math.nan), ("zero", 0)])
def test_after_its_retries_a_response_is_skipped_or_scored_0(form, policy, stand_in, tmp_path):
    texts = ["raise 9", "none 9", "die 9", "fine 0"]
    rewards = scores(tmp_path, form, texts, "reward.retries=1", f"reward.on_error={policy}")
    assert [each.score for each in rewards] == pytest.approx([stand_in] * 3 + [1], nan_ok=True)
    for reward, cause in zip(rewards, ["503", "must return a number", "died"], strict=False):
        assert cause in reward.error and "tried 2 times" in reward.error
    assert form == "awaited" or (tmp_path / "raise 9").read_text() == ".."


def test_an_async_call_that_ends_its_process_costs_the_others_nothing(tmp_path):
    texts = ["die 9", "fine 0", "good 0"]
    rewards = scores(tmp_path, "awaited", texts, "reward.retries=0", "reward.on_error=zero")
    assert [each.score for each in rewards] == [0, 1, 1]


@pytest.mark.parametrize(("text", "expected"), [("none 9", [0, 1]), ("raise 9", [0, 0])])
def test_a_batch_function_loses_only_the_scores_that_it_does_not_return(text, expected, tmp_path):
    rewards = scores(tmp_path, "batch", [text, "fine 0"], "reward.on_error=zero")
    assert [each.score for each in rewards] == expected


@pytest.mark.parametrize("form", ["plain", "batch"])
def test_by_default_a_call_that_always_fails_stops_the_run(form, tmp_path):
    with pytest.raises(StepError, match=r"(?s)ConnectionError: 503.*tried 6 times"):
        scores(tmp_path, form, ["fine 0", "raise 9"])


def test_a_call_that_backs_off_holds_up_no_other_and_ends_with_the_pool(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "FIRST_BACK_OFF_S", 1000)
    monkeypatch.setattr(calls, "LONGEST_BACK_OFF_S", 4000)
    for failures, longest in (1, 1000), (2, 2000), (3, 4000), (9, 4000):
        assert longest / 2 <= calls.back_off_s(failures) <= longest
    settings = "custom_reward_function.name=plain", "reward.num_workers=1"
    with pool(tmp_path, FLAKY, *settings) as rewards:
        waiting = rewards.submit("row", [response("raise 1")])
        assert all(score_all(rewards, ["fine 0"])) and not waiting.done()
    with pytest.raises(RunError, match="the run has ended"):
        waiting.result(60)


class Judge(BaseHTTPRequestHandler):
    """Scores a text. While it is flaky, it answers a third of its calls with 503."""

    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"]))
        server = self.server
        with server.lock:
            server.counts["calls"] += 1
            is_due = 3 * server.counts["failures"] < server.counts["calls"]
            # One text is never refused so often that timing could use up its retries.
            fails = self.path == "/flaky" and is_due and server.counts[text] < 2
            server.counts.update(["failures", text] if fails else [])
        self.send_response(503 if fails else 200)
        self.end_headers()
        self.wfile.write(str(zlib.crc32(text) % 100 / 100).encode())

    def log_message(self, *_):
        pass


ASKS_THE_JUDGE = """
    import http.client, os

    def compute_score(solution_str, **_):
        print("asking the judge")
        judge = http.client.HTTPConnection("127.0.0.1", int(os.environ["JUDGE_PORT"]))
        judge.request("POST", os.environ["JUDGE_PATH"], ascii(solution_str))
        if (answer := judge.getresponse()).status != 200:
            raise ConnectionError(f"HTTP {answer.status}")
        return float(answer.read())
"""


def break_stdout():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)


@pytest.mark.ranks
def test_a_flaky_judge_and_a_closed_stdout_change_no_score_of_a_run(models, job, tmp_path):
    settings = {
        "custom_reward_function__path": write(tmp_path, ASKS_THE_JUDGE),
        "data__val_files": tmp_path / "prompts.jsonl",
        "data__val_max_samples": 9,
        "trainer__test_freq": 1,
    }
    found = {}
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as judge:
        judge.lock = threading.Lock()
        threading.Thread(target=judge.serve_forever, daemon=True).start()
        for health, prepare in ("healthy", None), ("flaky", break_stdout):
            judge.counts = Counter()
            overrides = job(
                models("llama"), trainer__default_local_dir=tmp_path / health, **settings
            )
            env = {"JUDGE_PORT": str(judge.server_port), "JUDGE_PATH": f"/{health}"}
            status, said = command("train", *overrides, prepare=prepare, **env)
            assert status == 0, said
            assert ("asking the judge" in said) == (health == "healthy")
            rows = tiny.read_lines(tmp_path / health / "metrics.jsonl")
            kinds = "val-", "critic/score"
            found[health] = [{k: v for k, v in row.items() if k.startswith(kinds)} for row in rows]
        judge.shutdown()
    assert judge.counts["failures"] / judge.counts["calls"] > 0.3
    assert found["flaky"] == found["healthy"] and len(found["flaky"]) == 3
    assert all(0 < row["val-core/tiny/acc/mean@1"] < 1 for row in found["flaky"])


BY_TRUTH = """
    import time

    def compute_score(ground_truth, **_):
        if ground_truth == "raise":
            raise ConnectionError("the judge is down")
        time.sleep(999 if ground_truth == "hang" else 0)
        return {"right": 1, "wrong": 0, "nan": float("nan"), "none": None}[ground_truth]
"""


def held_out(job, models, folder, truths):
    rows = tiny.write_rows(folder / "held-out.jsonl", [tiny.row("q", each) for each in truths])
    return job(
        models("llama"),
        custom_reward_function__path=write(folder, BY_TRUTH),
        data__val_files=rows,
        trainer__validation_data_dir=folder / "answers",
        reward="{retries:0,timeout:1}",
    )


@pytest.mark.ranks
def test_eval_keeps_its_responses_and_counts_all_failures_before_it_stops(models, job, tmp_path):
    truths = ["right", "wrong"] * 2 + ["nan", "none", "hang", "raise"]
    overrides = held_out(job, models, tmp_path, truths)
    status, said = command("eval", "--json", *overrides)
    assert status == 1 and "error: the reward function failed on" in said
    metrics = json.loads(next(line for line in said.splitlines() if line.startswith("{")))
    assert metrics["val-core/tiny/acc/mean@1"] == 0.25
    assert metrics["val-aux/tiny/unscored/count"] == 4
    answers = {each["gts"]: each for each in tiny.read_lines(tmp_path / "answers/0.jsonl")}
    assert answers.keys() == set(truths) and "judge is down" in answers["raise"]["reward_error"]

    status, said = command("train", *overrides, "trainer.val_only=true", "reward.on_error=skip")
    assert status == 0 and "held-out acc 0.250  (4 without a score" in said
    assert "As many as 4 had none, at step 0" in command("report", str(tmp_path / "run"))[1]


@pytest.mark.ranks
@pytest.mark.parametrize("program", [["eval"], ["train", "trainer.val_only=true"]])
def test_a_validation_without_any_score_does_not_exit_0(program, models, job, tmp_path):
    overrides = held_out(job, models, tmp_path, ["nan", "raise"])
    status, said = command(*program, *overrides, "reward.on_error=zero")
    assert status == 1 and "none of the 2 validation responses got a score" in said
    assert len(tiny.read_lines(tmp_path / "answers/0.jsonl")) == 2


FAILS_ON_SOME = """
    import zlib

    def compute_score(solution_str, **_):
        if (number := zlib.crc32(solution_str.encode())) % 4 == 0:
            raise ConnectionError("503")
        return {"score": number % 7, "style": number % 5}
"""


@pytest.mark.ranks
def test_an_error_scored_0_is_counted_and_passes_gdpo_and_the_filter(models, job, tmp_path):
    overrides = job(
        models("llama"),
        custom_reward_function__path=write(tmp_path, FAILS_ON_SOME),
        reward="{retries:0,on_error:zero}",
        algorithm__adv_estimator="gdpo",
        algorithm__gdpo_reward_keys="[style]",
        algorithm__filter_groups="{enable:true,metric:style,max_num_gen_batches:9}",
        steps=1,
    )
    ranks.Launched(1, overrides).succeeds()
    (row,) = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    failed = [s for s in tiny.read_lines(tmp_path / "samples/1.jsonl") if "reward_error" in s]
    assert row["reward/errors"] == len(failed) > 0 and {s["score"] for s in failed} == {0}
