"""`hybrid3d check`."""

import subprocess
import sys

import pytest

from tests import tiny
from tests.agents.scripted import ROLLOUT

TOOL = """
from hybrid3d.agents import function_tool

@function_tool
def double(number: int):
    '''Double a number.

    Args:
        number: What to double.
    '''
    return f"twice is {2 * number}"
"""


def check(*arguments):
    command = [sys.executable, "-m", "hybrid3d", "check", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_shows_the_prompt_and_calls_the_reward_and_the_tools(models, job, tmp_path):
    rows = [tiny.row("x" * n + "\x1b[2J", truth=str(n), agent_name="tool_agent") for n in (1, 11)]
    (tmp_path / "tool.py").write_text(TOOL)
    (tmp_path / "reward.py").write_text(
        "compute_score = lambda solution_str, ground_truth, **_: solution_str == ground_truth"
    )
    overrides = job(
        models("llama"),
        data__train_files=tiny.write_rows(tmp_path / "rows.jsonl", rows),
        data__train_batch_size=2,
        data__max_prompt_length=400,
        custom_reward_function__path=tmp_path / "reward.py",
    )
    done = check(
        *overrides, f"{ROLLOUT}.multi_turn.function_tool_path={tmp_path}/tool.py", "--response=11"
    )
    assert done.returncode == 0, done.stderr
    assert (
        "2 training and 0 validation prompts" in done.stdout and "Double a number." in done.stdout
    )
    assert [line.count('"score": 1') for line in done.stdout.splitlines() if "'11' " in line] == [
        0,
        1,
    ]
    assert "twice is 2" in done.stdout and "\x1b" not in done.stdout
    assert not (tmp_path / "run").exists()


def test_odd_rows_and_unused_tools_get_warnings(models, job, tmp_path):
    answered = tiny.row("a")
    answered["prompt"].append({"role": "assistant", "content": "1"})
    rows = [tiny.row("a"), answered, tiny.row("a"), tiny.row("b", truth=None)]
    (tmp_path / "tool.py").write_text(TOOL)
    overrides = job(models("llama"), data__train_files=tiny.write_rows(tmp_path / "r.jsonl", rows))
    done = check(*overrides, f"{ROLLOUT}.multi_turn.function_tool_path={tmp_path}/tool.py")
    truth, answer, tools = (x for x in done.stdout.splitlines() if x.startswith("warning"))
    assert "line 4" in truth and "line 2" in answer and "tool_agent" in tools


def test_one_row_that_cannot_score_or_that_shows_an_unknown_tool_is_named(models, job, tmp_path):
    def row(tool, truth):
        made = tiny.row("a", truth=truth, agent_name="tool_agent")
        call = f'<tool_call>{{"name": "{tool}", "arguments": {{}}}}</tool_call>'
        return made | {"prompt": [{"role": "assistant", "content": call}, *made["prompt"]]}

    (tmp_path / "tool.py").write_text(TOOL)
    (tmp_path / "reward.py").write_text(
        "compute_score = lambda solution_str, ground_truth, **_: solution_str == ground_truth"
    )
    rows = [row("double", "1"), row("triple", "1"), row("double", 1), row("double", "1")]
    overrides = job(
        models("llama", max_position_embeddings=1024),
        data__train_files=tiny.write_rows(tmp_path / "rows.jsonl", rows),
        data__max_prompt_length=800,
        custom_reward_function__path=tmp_path / "reward.py",
        rollout__multi_turn__function_tool_path=tmp_path / "tool.py",
    )
    tool, reward = (x for x in check(*overrides).stdout.splitlines() if x.startswith("warning"))
    assert "1 of 4 rows show a call" in tool and "line 2" in tool
    assert "on 1 of" in reward and "line 3" in reward


@pytest.mark.parametrize(("arguments", "status"), [('{"number": 4}', 0), ('{"number": null}', 2)])
def test_a_tool_must_not_fail_on_the_users_own_call(arguments, status, models, job, tmp_path):
    (tmp_path / "tool.py").write_text(TOOL)
    overrides = job(
        models("llama"),
        data__max_prompt_length=400,
        rollout__agent__default_agent_loop="tool_agent",
        rollout__multi_turn__function_tool_path=tmp_path / "tool.py",
    )
    done = check(*overrides, "--call", "double", arguments)
    assert done.returncode == status and ("twice is 8" in done.stdout) == (status == 0)


@pytest.mark.parametrize(
    ("reward", "limit", "cause"),
    [
        ("int(solution_str)", 48, "line 1, whose ground truth is '1', for the response '#### 1'"),
        ("0", 20, "over data.max_prompt_length=20"),
    ],
)
def test_it_exits_with_2_and_the_cause(reward, limit, cause, models, job, tmp_path):
    (tmp_path / "reward.py").write_text(f"compute_score = lambda solution_str, **_: {reward}")
    settings = {
        "custom_reward_function__path": tmp_path / "reward.py",
        "data__max_prompt_length": limit,
    }
    done = check(*job(models("llama"), **settings))
    assert done.returncode == 2 and cause in done.stderr


def test_it_does_not_say_ok_of_scores_or_validation_that_would_mislead(models, job, tmp_path):
    (tmp_path / "tool.py").write_text(TOOL)
    (reward := tmp_path / "reward.py").write_text(
        "in_text = lambda solution_str, ground_truth, **_: ground_truth in solution_str\n"
        "last = lambda extra_info, ground_truth, **_: "
        "ground_truth in extra_info['response_messages'][-1]['content']\n"
        "unknown = lambda **_: float('nan')"
    )

    def check_with(name, **more):
        overrides = job(
            models("llama"),
            data__max_prompt_length=400,
            custom_reward_function=f"{{path:{reward},name:{name}}}",
            rollout__agent__default_agent_loop="tool_agent",
            rollout__multi_turn__function_tool_path=tmp_path / "tool.py",
            **more,
        )
        return check(*overrides)

    assert check_with("last").stdout.splitlines()[-1].startswith("ok")
    *_, leak, reply, last = check_with(
        "in_text", data__val_files=tmp_path / "prompts.jsonl"
    ).stdout.splitlines()
    assert "40 of 40 validation rows are also training rows" in leak
    assert "a tool's reply alone earns the reward" in reply and not last.startswith("ok")
    done = check_with("unknown")
    assert done.returncode == 2 and "no score above is a finite number" in done.stderr


def test_text_that_the_locale_lacks_is_shown_as_escapes(models, job, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = check(*job(models("llama")), "--response", "café")
    assert done.returncode == 0, done.stderr
    assert r"caf\xe9" in done.stdout
