"""The built-in scorers, and users' functions in the worker pool."""

import datetime
import json
import math
import os
import subprocess
import sys
import textwrap
import time
from decimal import Decimal

import numpy as np
import psutil
import pytest

from hybrid3d.errors import InputError, RunError
from hybrid3d.rewards import compute_score
from hybrid3d.rewards.builtin import why_unscorable
from tests import ranks, tiny
from tests.rewards.pools import is_running, pool, response, score_all, write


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


def pairs(table):
    """Read a table of `answer ~ truth`, with one or more on each line."""
    cells = (cell for line in table.strip().splitlines() for cell in line.split(" ; "))
    return [tuple(side.strip() for side in cell.split(" ~ ")) for cell in cells]


DIFFERENT = r"""
    1/3^{60} ~ 1/3^{61} ; 2^{-2024} ~ 2^{-2023} ; \frac{1}{2024!} ~ \frac{1}{2023!}
    e^{-10^6} ~ 2e^{-10^6} ; x/3^{60} ~ x/3^{61} ; (1,2,3^{-60}) ~ (1,2,3^{-61}) ; 10^{-30} ~ 0
    x < 3^{-60} ~ x < 3^{-61} ; \sqrt2+10^{-40} ~ \sqrt2 ; 10^{30}+1 ~ 10^{30}
    \begin{pmatrix}3^{-60}\\1\end{pmatrix} ~ \begin{pmatrix}3^{-61}\\1\end{pmatrix}
    0.0000001 ~ 0.0000004 ; 7.0000001 ~ 7 ; 0.333333 ~ 1/3 ; 3.141593 ~ \pi ; 1E-8 ~ 1E-9
    12345678901234567891.0 ~ 12345678901234567890 ; 0.3333333333333334 ~ 0.3333333333333333
    [0,0.0000001] ~ [0,0.0000002] ; 0.\overline{3} ~ 0.3 ; 0.333\ldots ~ 0.333
    101_2 ~ 101_3 ; 101_{2} ~ 101 ; (101)_2 ~ (101)_3 ; 1.1_2 ~ 1.1_3 ; (11_2, 1) ~ (11_3, 1)
    0.5\% ~ 50\% ; 50\% ~ 5000 ; 0.00001\% ~ 0.00002\%
    5\text{ cm} ~ 5\text{ m} ; 5 cm^2 ~ 5 cm^3 ; 5 cents ~ \$5 ; 2m ~ 2 ; 2t ~ 2h ; 2 ab ~ 2
    4:30\text{ a.m.} ~ 4:30\text{ p.m.} ; 20^\circ C ~ 20^\circ F ; 5\text{ million} ~ 5
    2\text{ hours }30\text{ minutes} ~ 2 ; 3\text{ fourths} ~ 3 ; 7\text{ squared} ~ 7
    7\text{ or 8} ~ 7 ; 7\text{ or more} ~ 7 ; $7$ or $8$ ~ 7 ; It is not $7$ ~ 7 ; 2$\pi$ ~ \pi
    x=3 or x=7 ~ 7 ; x >= 7 ~ 7 ; 2 3 ~ 5 ; 2 3 ~ 23 ; 2(3) ~ 5 ; (2)(3) ~ 5 ; 1,2 ~ 12
    4:30 ~ 2:15 ; 2024-01-05 ~ 2024-05-01 ; seat ~ east ; R+r ~ 2r ; f'(x) ~ f(x)
    x^2+1=0 ~ x^2+2=0 ; 1,2,2 ~ 1,1,2 ; (1,2) ~ \{1,2\} ; (2,1) ~ (1,2) ; [1,2] ~ (1,2)
    1,2,\ldots ~ 1,2 ; 5 \mod 3 ~ 2 \mod 7 ; \sin 30^\circ ~ \sin 30 ; 1e-07 ~ e-7
"""
EQUAL = r"""
    3^{-60} ~ \frac{1}{3^{60}} ; 2^{2024} ~ 4^{1012} ; \sqrt2+\sqrt3 ~ \sqrt{5+2\sqrt6}
    10^{-7} ~ 0.0000001 ; 1e-07 ~ 10^{-7} ; 2e-1 ~ -1+2e ; 0.1\overline{6} ~ 1/6 ; 7.0 ~ 7
    \frac13 ~ 0.3333333333333333 ; 2\frac12 ~ 2.5 ; 2 1/2 ~ 2.5 ; 2(3) ~ 6 ; 101_{2} ~ 101_2
    50\% ~ 0.5 ; 50\% ~ 50 ; 12.5 ~ 12.5\% ; 5\text{ million} ~ 5,000,000 ; 6:8 ~ 3:4
    1 000 ~ 1000 ; 10,\!080 ~ 10080 ; 1{,}000 ~ 1000 ; \$1,000.50 ~ 1000.5 ; x=1,000 ~ 1000
    7 dollars ~ 7 ; 7 ~ 7\text{ square feet} ; 7cm ~ 7 ; 5 m ~ 5 ; 7 students ~ 7 ; 30^\circ ~ 30
    5\text{ cm} ~ 5 centimeters ; \$5 ~ 5\text{ dollars} ; 7\mathrm{th} ~ 7 ; \textbf{7} ~ 7
    The sum is $7$ ~ 7 ; The value of $x$ = 7 ~ 7 ; $7$ ways ~ 7 ; a+b = 7 ~ 7 ; 7 ~ x=7
    \text{(A)} ~ A ; East ~ \text{east} ; 2 ab ~ 2ba ; \frac12 m v^2 ~ mv^2/2 ; |x-2| ~ |2-x|
    2x-y+3=0 ~ y=2x+3 ; (1,2) ~ 1<x<2 ; 1\pm\sqrt2 ~ 1-\sqrt2,1+\sqrt2 ; 2,1,1 ~ 1,1,2
    0.5 mg ~ mg/2 ; \frac12 m ~ 0.5 ; \frac12 m ~ m/2
    \log_2(8) ~ 3 ; \sin 30^\circ ~ 0.5 ; (0.5,1.5] ~ (\frac12,\frac32] ; 3 cm, 4 cm ~ 4,3
"""


def verdicts(answer, truth):
    in_a_box = compute_score("boxed", rf"So $\boxed{{{answer}}}$.", truth)
    return [bool(in_a_box), compute_score("math_dapo", f"Answer: {answer}", truth)["acc"]]


@pytest.mark.parametrize(("answer", "truth"), pairs(DIFFERENT))
def test_a_different_value_never_scores(answer, truth):
    assert verdicts(answer, truth) == [False, False]


@pytest.mark.parametrize(("answer", "truth"), pairs(EQUAL))
def test_the_same_value_scores_however_it_is_written(answer, truth):
    assert verdicts(answer, truth) == [True, True]


@pytest.mark.parametrize(
    "response", [r"$\boxed 7$ it is", r"\boxed 7.", r"\boxed{7}, in \boxed as asked"]
)
def test_a_box_needs_no_braces_and_stands_in_for_an_answer_line(response):
    assert compute_score("boxed", response, "7") == 1
    assert compute_score("math_dapo", response, "7")["score"] == 1


@pytest.mark.parametrize("source", ["openai/gsm8k", "hybrid3d/sums", "boxed"])
@pytest.mark.parametrize(
    ("truth", "answer"),
    [
        (Decimal("72.00"), "72"),
        (Decimal("1E+2"), "100"),
        (b"72", "72"),
        (np.float64(72), "72"),
        (float(np.float32(0.1)), "0.1"),
        (np.array([5, 72]), "72"),
        ([None, [b"72"]], "72"),
        (1e-07, "0.0000001"),
        (1e23, "1" + "0" * 23),
    ],
)
def test_a_truth_scores_however_it_is_stored(source, truth, answer):
    assert why_unscorable(source, truth) is None
    assert compute_score(source, rf"#### {answer} \boxed{{{answer}}}", truth) == 1
    assert compute_score(source, r"#### 3 \boxed{3}", truth) == 0


@pytest.mark.parametrize("source", ["openai/gsm8k", "boxed", "math_dapo"])
@pytest.mark.parametrize(
    "truth", [math.nan, math.inf, Decimal("NaN"), "", " ", "$$", [], [None], {"a": 7}, b"\xff"]
)
def test_a_truth_that_nothing_can_match_is_refused(source, truth):
    assert "reward_model.ground_truth is" in why_unscorable(source, truth)
    with pytest.raises(ValueError, match="ground_truth"):
        compute_score(source, "7", truth)


@pytest.mark.parametrize("truth", [True, datetime.date(2024, 1, 5), "seven"])
def test_a_truth_that_is_no_number_suits_only_the_maths_scorers(truth):
    assert "needs a number" in why_unscorable("openai/gsm8k", truth)
    assert compute_score("boxed", rf"\boxed{{{truth}}}", truth) == 1


def until(happened):
    deadline = time.monotonic() + 60
    while not happened():
        assert time.monotonic() < deadline
        time.sleep(0.02)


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
def test_a_call_that_never_returns_costs_only_itself(kind, tmp_path):
    code = f"""
        import asyncio
        {kind} compute_score(solution_str, **_):
            while solution_str == "spin":
                pass
            {"await asyncio.sleep(999 * (solution_str == 'wait'))" if "async" in kind else ""}
            return 1
    """
    others = set(psutil.Process().children())
    with pool(tmp_path, code, "reward.timeout=0.5") as rewards:
        results = score_all(rewards, ["a", "spin", "b", "wait", "spin", "spin", "c"])
        assert [bool(result) for result in results] == [1, 0, 1, kind == "def", 0, 0, 1]
        assert all(score_all(rewards, "abcd"))
        until(lambda: len(set(psutil.Process().children()) - others) <= 2)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("def compute_score(**_): return 1 / 0", RunError, r"row x: (?s:.*)ZeroDivisionError"),
        ("def compute_score(**_): return None", RunError, r"row x: (?s:.*)must return a number"),
        ("def compute_score(**_): return {'acc': 1}", RunError, r"row x: (?s:.*)'score'"),
        ("def compute_score(**_): exit()", RunError, "row x: its process died"),
        ("def compute_score(text): return 1", InputError, "name: compute_score: .*solution_str"),
        ("def other(): pass", InputError, "has no function or class 'compute_score'"),
        ("import verl.utils", InputError, "'verl'; hybrid3d.rewards.compute_score"),
        ("import no_such_module", InputError, "path: cannot load .*no_such_module"),
    ],
)
def test_a_broken_reward_is_named(body, error, message, tmp_path):
    with pool(tmp_path, body, "reward.retries=0") as rewards, pytest.raises(error, match=message):
        score_all(rewards, "x")


def test_any_object_beside_the_score_becomes_plain_data(tmp_path):
    code = """
        import decimal, fractions, numpy, sympy

        class Hostile:
            def __float__(self): raise RuntimeError
            def __str__(self): raise RuntimeError
            __repr__ = __str__

        def compute_score(**_):
            cycle, wide = [], [0]
            cycle.append(cycle)
            for _ in range(25):
                wide = [wide] * 10
            return {
                "score": decimal.Decimal("0.5"), "pred": sympy.Symbol("x") + 1, "complex": 1j,
                "fraction": fractions.Fraction(1, 4), "array": numpy.eye(2), "\\ud800": "\\udfff",
                "hostile": Hostile(), Hostile(): 1, "cycle": cycle, "wide": wide,
                "digits": 10**5000, "long": "x" * 10**7, "big": numpy.zeros((10**4, 10**4), bool),
            }
    """
    with pool(tmp_path, code) as rewards:
        (details,) = score_all(rewards, "x")
    expected = {"score": 0.5, "pred": "x + 1", "complex": "1j", "fraction": 0.25}
    assert details.items() >= (expected | {"array": [[1, 0], [0, 1]]}).items()
    assert len(details) == 13
    assert len(json.dumps(details, ensure_ascii=False).encode()) < 10**6


@pytest.mark.parametrize(
    "function",
    [
        "(task, text, truth, info, k): return len(text) * k, 'a note'",
        "(task, text, truth, info=None, **more): return [len(text) * more['k']]",
        "(*values, k): return len(values[1]) * k",
        "(*, solution_str, k, **_): return len(solution_str) * k",
        "(solution_str, ground_truth, data_source, extra_info, k): return len(solution_str) * k",
    ],
)
def test_prime_calls_by_position_where_it_can_and_takes_the_first_item(function, tmp_path):
    settings = "reward_model.reward_manager=prime", "+custom_reward_function.reward_kwargs.k=2"
    with pool(tmp_path, f"def compute_score{function}", *settings) as rewards:
        assert score_all(rewards, ["abc"]) == [{"score": 6, "acc": 6}]


def test_the_batch_form_has_the_time_limits_of_all_its_responses(tmp_path):
    code = """
        import time
        def compute_score(solution_strs, **_):
            time.sleep(0.5 if len(solution_strs) > 1 else 999)
            return [1] * len(solution_strs)
    """
    with pool(tmp_path, code, "reward_model.reward_manager=batch", "reward.timeout=0.1") as rewards:
        assert len(rewards.submit("a batch", [response("x")] * 500).result(60)) == 500
        assert rewards.submit("a batch", [response("x")]).result(60) is None


@pytest.mark.parametrize(
    "entry",
    [
        "compute_score = judge",
        "def compute_score(**arguments): return judge(**arguments)",
        "def compute_score(**arguments): return asyncio.ensure_future(judge(**arguments))",
    ],
)
def test_a_slow_async_call_does_not_hold_up_later_ones(entry, tmp_path):
    """The first call ends only when a later one tells it to."""
    code = f"""
        import asyncio, pathlib
        told = asyncio.Event()
        async def judge(solution_str, **_):
            if solution_str == "slow":
                pathlib.Path(__file__).with_name("started").touch()
                await told.wait()
            told.set()
            return 1
        {entry}
    """
    with pool(tmp_path, code, "reward.num_workers=1") as rewards:
        slow = rewards.submit("row", [response("slow")])
        until((tmp_path / "started").exists)
        assert all(score_all(rewards, "ab")) and slow.result(60)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_blocked_worker_leaves_the_other_calls_to_other_workers(kind, tmp_path):
    code = f"""
        import time
        {kind} compute_score(solution_str, **_):
            time.sleep(999 * (solution_str == "slow"))
            return 1
    """
    with pool(tmp_path, code) as rewards:
        rewards.wait_until_ready()
        slow = rewards.submit("row", [response("slow")])
        assert all(score_all(rewards, "x" * 20))
    with pytest.raises(RunError):
        slow.result(60)


def test_an_import_that_never_ends_is_stopped_also_in_a_restarted_worker(tmp_path, monkeypatch):
    code = """
        import pathlib, time
        while pathlib.Path(__file__).with_name("hang").exists():
            time.sleep(1)
        def compute_score(**_):
            time.sleep(999)
    """
    message = "importing .*reward.py took over 0.5 s"
    settings = "reward.num_workers=1", "reward.timeout=0.1", "reward.retries=1"
    with pool(tmp_path, code, *settings) as rewards:
        rewards.wait_until_ready()
        monkeypatch.setattr("hybrid3d.workers.starters.IMPORT_TIMEOUT_S", 0.5)
        (tmp_path / "hang").touch()
        assert score_all(rewards, "x") == [None]
        with pytest.raises(RunError, match=f"row y: .*{message}"):
            score_all(rewards, "y")
    with pool(tmp_path, code) as rewards, pytest.raises(InputError, match=message):
        rewards.wait_until_ready()


DELEGATES = """
    import colorsys, google.protobuf, helper, math_verify
    import hybrid3d.rewards

    def compute_score(**_):
        assert math_verify.parse and colorsys.rgb_to_hsv and helper.MINE
        return hybrid3d.rewards.compute_score("boxed", r"\\boxed{1+1}", "2")
"""


@pytest.mark.parametrize("place", ["elsewhere", "current folder", "PYTHONPATH"])
def test_a_users_files_hide_no_library(place, tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text(textwrap.dedent(DELEGATES))
    (tmp_path / "helper.py").write_text("MINE = True")
    hidden = ["sympy", "colorsys", "google"] + ["asyncio", "psutil"] * (place != "PYTHONPATH")
    for name in hidden:
        (tmp_path / f"{name}.py").write_text("raise ImportError('this is not the library')")
    if place == "current folder":
        monkeypatch.chdir(tmp_path)
    if place == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    settings = f"custom_reward_function.path={tmp_path}/math_verify.py", "reward.num_workers=1"
    with pool(tmp_path, "", *settings) as rewards:
        assert score_all(rewards, "x")[0]["score"] == 1


def test_a_module_in_the_current_folder_can_be_the_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "def compute_score(**_): return 1"
    with pool(tmp_path, code, "custom_reward_function.path=pkg://reward") as rewards:
        assert all(score_all(rewards, "x"))


@pytest.mark.parametrize(
    "damage",
    [
        "sys.modules['math_verify'] = None",
        "import math_verify.grader; math_verify.grader.sympy_expr_eq = None",
    ],
)
def test_a_broken_math_verify_is_an_error_and_not_a_wrong_answer(damage, tmp_path):
    code = f"""
        import sys, hybrid3d.rewards
        {damage}
        def compute_score(**_):
            return hybrid3d.rewards.compute_score("boxed", r"\\boxed{{1+1}}", "2")
    """
    broken = pool(tmp_path, code, "reward.retries=0")
    with broken as rewards, pytest.raises(RunError, match="need math_verify"):
        score_all(rewards, "x")


# It starts a child, and a grandchild that is an orphan in a session of its own.
STARTS_PROCESSES = """
    import asyncio, pathlib, subprocess, time
    {} compute_score(**_):
        child = subprocess.Popen(["sleep", "100"])
        orphan = subprocess.check_output("setsid sleep 100 >/dev/null & echo $!", shell=True)
        pathlib.Path(__file__).with_name("pids").write_text(f"{{child.pid}} {{orphan.decode()}}")
        {}.sleep(100)
"""
RANK = """
import os, signal, sys
from hybrid3d.config import load_config
from hybrid3d.rewards.functions import Response
from hybrid3d.rewards.pool import RewardPool
rewards = RewardPool(load_config(sys.argv[1:]), 1)
call = rewards.submit("row", [Response("source", "text", 1, {})])
exec(input())
input()
"""


@pytest.mark.parametrize(
    ("ending", "kind", "timeout"),
    [
        ("rewards.close()", ("def", "time"), 300),
        ("os._exit(1)", ("def", "time"), 300),
        ("os.killpg(0, signal.SIGKILL)", ("def", "time"), 300),
        ("call.result()", ("def", "time"), 1),
        ("call.result()", ("async def", "await asyncio"), 1),
    ],
)
def test_a_rewards_processes_end_with_the_rank_or_the_time_limit(ending, kind, timeout, tmp_path):
    path, pids = write(tmp_path, STARTS_PROCESSES.format(*kind)), tmp_path / "pids"
    settings = f"custom_reward_function.path={path}", f"reward.timeout={timeout}"
    command = [sys.executable, "-c", RANK, *settings, "reward.num_workers=1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as rank:
        try:
            until(lambda: pids.exists() and pids.read_text())
            os.write(rank.stdin.fileno(), f"{ending}\n".encode())
            until(lambda: not any(is_running(int(pid)) for pid in pids.read_text().split()))
        finally:
            rank.kill()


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
def test_details_may_differ_and_each_response_is_scored_once(job, models, tmp_path):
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
def test_late_and_nan_scores_are_named_and_the_run_goes_on(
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
def test_a_timeout_can_stop_the_run(job, models, tmp_path):
    rows, settings = (
        [tiny.row("q", n) for n in range(4)],
        {"reward__timeout": 0.2, "reward__on_timeout": "stop"},
    )
    with pytest.raises(AssertionError, match=r"StepError: .*own\.jsonl, line 2"):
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
