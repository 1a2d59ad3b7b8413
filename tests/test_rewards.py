"""The built-in scorers, and users' functions in the worker pool."""

import math
import textwrap
from contextlib import closing

import pytest

import ranks
import tiny
from hybrid3d.config import load_config
from hybrid3d.errors import InputError, RunError
from hybrid3d.rewards import compute_score
from hybrid3d.rewards.pool import RewardPool


@pytest.mark.parametrize(
    ("source", "response", "truth", "score"),
    [
        ("openai/gsm8k", "#### 5 no, #### 1,072\n", "1072", 1),
        ("openai/gsm8k", "#### 1000", ["7", "1,000"], 1),
        ("openai/gsm8k", "#### -72", -72.0, 1),
        *(
            ("openai/gsm8k", text, "72", 0)
            for text in ("#### 72.", "#### 72.0", "####72", "#### $72", "72")
        ),
        ("openai/gsm8k", "#### 72" + " " * 300, "72", 0),
        ("hybrid3d/sums", "3 + 4 = 7.", "7", 1),
        ("hybrid3d/sums", "7 = 3 + 4", "7", 0),
        ("hybrid3d/sums", "0.7", "7", 0),
        ("lighteval/MATH", r"\boxed{3} or \boxed{\dfrac{2}{4}} then", "0.5", 1),
        ("lighteval/MATH", r"$\boxed{(x+1)^2}$", "x^2+2x+1", 1),
        ("lighteval/MATH", r"\boxed{\{1, 2\}}", r"\{2,1\}", 1),
        ("lighteval/MATH", r"\boxed{\frac12} or \boxed{\frac13}", r"\frac{1}{2}", 0),
        ("lighteval/MATH", r"0.5, or \boxed{0.5", "0.5", 0),
        ("aime2024", "So\nAnswer: $025$.", 25, {"score": 1, "acc": True, "pred": "$025$"}),
        ("math_dapo", "25", "25", {"score": -1, "acc": False, "pred": "[INVALID]"}),
    ],
)
def test_built_in_scorers(source, response, truth, score):
    assert compute_score(source, response, truth) == score


def write(folder, code):
    (folder / "reward.py").write_text(textwrap.dedent(code))
    return folder / "reward.py"


def pool(folder, code, *settings):
    config = load_config(
        [f"custom_reward_function.path={write(folder, code)}", "reward.num_workers=2", *settings]
    )
    return closing(RewardPool(config, ranks_per_node=1))


def score_all(rewards, texts):
    rewards.wait_until_ready()
    futures = [rewards.submit(f"row {text}", "source", text, [1], {"k": 2}) for text in texts]
    return [future.result(timeout=60) for future in futures]


def test_whatever_works_in_a_script_works_in_a_reward(tmp_path):
    (tmp_path / "sibling.py").write_text("BONUS = 100")
    code = """
        import asyncio, dataclasses, multiprocessing, signal, subprocess
        import numpy, sibling

        @dataclasses.dataclass
        class Note:
            text: "str"

        def double(x):
            return 2 * x

        def compute_score(data_source, solution_str, ground_truth, extra_info, scale):
            signal.signal(signal.SIGALRM, lambda *_: None)
            print("noise")
            subprocess.run(["true"], check=True)
            with multiprocessing.get_context(solution_str).Pool(1) as workers:
                doubled = workers.apply(double, [ground_truth[0]])
            slept = asyncio.run(asyncio.sleep(0, extra_info["k"]))
            total = numpy.float32(sibling.BONUS + scale * doubled + slept)
            return {"score": total, "ok": numpy.bool_(True), "note": Note("x")}
    """
    with pool(tmp_path, code, "+custom_reward_function.reward_kwargs.scale=10") as rewards:
        results = score_all(rewards, ["fork", "spawn"])
    assert results == [{"score": 122, "ok": True, "note": "Note(text='x')"}] * 2


def test_plain_calls_run_in_parallel_and_async_ones_many_at_once(tmp_path):
    """Each call ends only when it has seen the others running."""
    plain = f"""
        import os, pathlib, time
        def compute_score(solution_str, **_):
            folder = pathlib.Path({str(tmp_path)!r})
            (folder / (solution_str + ".here")).touch()
            while len(list(folder.glob("*.here"))) < 2:
                time.sleep(0.01)
            return True
    """
    with pool(tmp_path, plain) as rewards:
        assert score_all(rewards, "ab") == [{"score": 1, "acc": True}] * 2
    awaited = """
        import asyncio
        running = 0
        async def compute_score(**_):
            global running
            running += 1
            await asyncio.sleep(0.2)
            seen, running = running, running - 1
            return seen
    """
    with pool(tmp_path, awaited) as rewards:
        assert max(result["score"] for result in score_all(rewards, "x" * 40)) >= 10


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_f24_a_call_that_never_returns_costs_only_itself(kind, tmp_path):
    code = f"""
        import asyncio
        {kind} compute_score(solution_str, **_):
            while solution_str == "spin":
                pass
            {"await asyncio.sleep(999 * (solution_str == 'wait'))" if "async" in kind else ""}
            return 1
    """
    with pool(tmp_path, code, "reward.timeout=0.5") as rewards:
        results = score_all(rewards, ["a", "spin", "b", "wait", "spin", "spin", "c"])
        assert [bool(result) for result in results] == [1, 0, 1, kind == "def", 0, 0, 1]
        assert all(score_all(rewards, "abcd"))
        assert sum(worker.process.poll() is None for worker in rewards._workers) <= 2


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("def compute_score(**_): return 1 / 0", RunError, r"row x: (?s:.*)ZeroDivisionError"),
        ("def compute_score(**_): return None", RunError, r"row x: (?s:.*)must return a number"),
        ("def compute_score(**_): return {'acc': 1}", RunError, r"row x: (?s:.*)'score'"),
        ("def compute_score(**_): exit()", RunError, "row x: its process died"),
        ("def compute_score(text): return 1", InputError, "name: compute_score: .*solution_str"),
        ("def other(): pass", InputError, "has no function 'compute_score'"),
        ("import verl.utils", InputError, "'verl'; hybrid3d.rewards.compute_score"),
        ("import no_such_module", InputError, "path: cannot load .*no_such_module"),
    ],
)
def test_a_broken_reward_is_named(body, error, message, tmp_path):
    with pool(tmp_path, body) as rewards, pytest.raises(error, match=message):
        score_all(rewards, "x")


def run(size, job, models, tmp_path, code, rows, **settings):
    prompts = tiny.write_rows(tmp_path / "own.jsonl", rows)
    settings |= {
        "custom_reward_function__path": write(tmp_path, code),
        "data__train_files": prompts,
    }
    said = ranks.run(size, ranks.just_fit, job(models("llama"), data__shuffle=False, **settings))[0]
    (tmp_path / "said").write_text(said)
    return tiny.read_lines(tmp_path / "run/metrics.jsonl"), tiny.read_lines(
        tmp_path / "samples/1.jsonl"
    )


@pytest.mark.ranks
def test_f23_details_may_differ_and_each_response_is_scored_once(job, models, tmp_path):
    code = f"""
        def compute_score(data_source, solution_str, ground_truth, extra_info):
            with open({str(tmp_path / "calls")!r}, "a") as file:
                file.write(f"{{ground_truth}}\\n")
            if data_source == "plain":
                return 1.0
            return {{"score": 0.0, "text": "x"}} | ({{"rare": 5}} if ground_truth == 0 else {{}})
    """
    rows = [tiny.row("q", n, "plain" if n % 2 else "detailed") for n in range(4)]
    layout = {"tp": 2, "pp": 2, "gen_tp": 2, "data__val_files": tmp_path / "own.jsonl"}
    (validation, step), _ = run(4, job, models, tmp_path, code, rows, steps=1, **layout)
    assert sorted((tmp_path / "calls").read_text().split()) == sorted("0123" * 5)
    assert (step["reward/rare/mean"], step["reward/acc/mean"], step["critic/score/mean"]) == (
        5,
        1,
        0.5,
    )
    assert validation["val-core/plain/acc/mean@1"] == 1
    assert validation["val-core/detailed/reward/mean@1"] == 0
    assert validation["val-aux/detailed/rare/mean@1"] == 5


SPINS = """
    def compute_score(solution_str, ground_truth, **_):
        while ground_truth == 1:
            pass
        return float("nan") if ground_truth == 2 else len(solution_str)
"""


@pytest.mark.ranks
@pytest.mark.parametrize(("policy", "score", "left_out"), [("skip", None, 4), ("zero", 0, 2)])
def test_f24_f20_late_and_nan_scores_are_named_and_the_run_goes_on(
    policy, score, left_out, job, models, tmp_path
):
    rows = [tiny.row("q", n) for n in range(8)]
    settings = {"reward__timeout": 0.5, "reward__on_timeout": policy, "rollout__n": 2}
    (first, second), samples = run(2, job, models, tmp_path, SPINS, rows, **settings)
    assert [s["score"] for s in samples[2:6]] == [score, score, None, None]
    assert (first["reward/timeouts"], first["reward/left_out"]) == (2, left_out)
    assert (second["reward/timeouts"], second["reward/left_out"]) == (0, 0)
    assert math.isfinite(first["actor/grad_norm"])
    said = (tmp_path / "said").read_text()
    assert "reward.timeout=0.5 s on 2 responses" in said and "own.jsonl, line 2" in said
    assert "2 scores are not finite" in said and "own.jsonl, line 3" in said


@pytest.mark.ranks
def test_f24_a_timeout_can_stop_the_run(job, models, tmp_path):
    rows, settings = (
        [tiny.row("q", n) for n in range(4)],
        {"reward__timeout": 0.2, "reward__on_timeout": "stop"},
    )
    with pytest.raises(AssertionError, match=r"RunError: .*own\.jsonl, line 2"):
        run(1, job, models, tmp_path, SPINS, rows, **settings)


@pytest.mark.ranks
def test_the_batch_form_sees_the_whole_batch_in_order(job, models, tmp_path):
    code = """
        def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
            return [{"score": i, "text": text} for i, text in enumerate(solution_strs)]
    """
    rows = [tiny.row("q", n) for n in range(4)]
    _, samples = run(2, job, models, tmp_path, code, rows, reward_model__reward_manager="batch")
    assert [(s["score"], s["text"]) for s in samples] == [
        (i, s["output"]) for i, s in enumerate(samples)
    ]
    assert len(samples) == 16


@pytest.mark.ranks
def test_a_reward_that_is_never_finite_ends_the_run(job, models, tmp_path):
    with pytest.raises(AssertionError, match="RunError: no response got a finite score in 3 steps"):
        run(1, job, models, tmp_path, SPINS, [tiny.row("q", 2)] * 4, steps=5)
