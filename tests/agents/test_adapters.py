"""The adapters, on the real OpenEnv and verifiers, which scripts/test.sh installs apart."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid3d.agents.environments.openenv_text import action_of
from hybrid3d.agents.environments.verifiers_client import HOST_PACKAGE
from hybrid3d.errors import InputError
from tests import ranks, tiny
from tests.agents.ledger import wait_until
from tests.agents.scripted import ROLLOUT, USER, call, replies, stage

AGENT = f"{ROLLOUT}.agent"
OPENENV, VERIFIERS = (
    Path(sys.prefix, "adapters", name, "bin") for name in ("openenv", "verifiers")
)

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module", autouse=True)
def keeping_bytecode():
    """verifiers starts a Python for each turn, which would otherwise compile its libraries."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(scope="module")
def server(keeping_bytecode):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [OPENENV / "uvicorn", "--app-dir", USER, "openenv_servers:app"]
        command += ["--fd", str(listener.fileno()), "--log-level", "critical"]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    yield url
    process.kill()
    process.wait()


def adapter(kind, name=None, **kwargs):
    """The overrides that make this the default environment, or one with a name."""
    keys = f"{AGENT}.environment", f"{AGENT}.environment_kwargs"
    if name:
        keys = f"{AGENT}.environments.{name}.type", f"{AGENT}.environments.{name}.kwargs"
    return [f"{keys[0]}={kind}", *(f"{keys[1]}.{k}={flow(v)}" for k, v in kwargs.items())]


def flow(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {flow(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value)


def guess(number):
    return f'I think {{so}}. {{"number": {number}}}'


def test_openenv_steps_json_actions_and_queues_for_a_full_server(server, tmp_path):
    rows = [{"seed": n, "reset": {"closed": str(tmp_path / f"closed{n}")}} for n in range(1, 9)]
    scripts = [[guess(0), guess(9), guess(n)] for n in range(1, 8)]
    scripts.append(["no action", '{"number": "x"}', guess(-1), guess(0), "never said"])
    turns = f"{ROLLOUT}.multi_turn.max_assistant_turns=4"
    with stage(tmp_path, *adapter("openenv", url=f"{server}/guess", prompt="Play."), turns) as play:
        *solved, stuck = play.play(rows, scripts)
    prompt = play.tokenizer.decode(stuck.prompt.ids)
    assert re.search(r'Play\.\n\nEnd each.*"required": \["number"\]}\n\nGuess\.<', prompt)
    assert "never shown" not in prompt
    for episode in solved:
        assert episode.episode.score == {"score": 0.5, "done": True}
        assert re.findall(r"user\n(\w+)", replies(play, episode)) == ["Higher", "Lower"]
    assert re.search("no JSON object.*valid integer.*no negative", replies(play, stuck), re.DOTALL)
    assert stuck.episode.score == {"score": -0.25, "done": False}
    assert (stuck.episode.events["broken_calls"], stuck.episode.events["tool_errors"]) == (2, 1)
    assert len([*tmp_path.glob("closed*")]) == 8


def test_openenvs_mcp_tools_are_the_models_and_the_server_can_end_an_episode(server, tmp_path):
    settings = adapter("openenv", url=f"{server}/notes", prompt="Take notes.", reward="last")
    a, b, c, d = (call("note", text=text) for text in "abcd")
    with stage(tmp_path, *settings, family="qwen2_5") as play:
        short, full = play.play([{"seed": 0}] * 2, [[a, call("note"), b], [a + b + c + d, a]])
    assert "Keep a note." in play.tokenizer.decode(short.prompt.ids)
    assert "\na and b\n" in replies(play, short) and short.episode.events["tool_errors"] == 1
    assert short.episode.score == {"score": 2.0, "done": False}
    assert full.episode.score == {"score": 3.0, "done": True} and full.episode.num_turns == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (adapter("openenv"), "needs either a url or a command"),
        (adapter("openenv", uri="x"), r"kwargs\.uri: Extra .* openenv takes url, command"),
        (adapter("openenv", command="false {port}"), r"kwargs\.command: it has exited"),
        (adapter("verifiers", env={"id": "x"}), r"kwargs\.python: Field required"),
        (adapter("verifiers", env={"id": "x"}, python="/no/python"), r"python: it has exited"),
    ],
)
def test_a_mistake_in_an_adapters_arguments_is_named(settings, message, tmp_path):
    with pytest.raises(InputError, match=message), stage(tmp_path, *settings):
        pass


JSON = st.recursive(
    st.integers() | st.text(), lambda inner: st.dictionaries(st.text(), inner), max_leaves=5
)


@given(st.text(), st.dictionaries(st.text(), JSON), st.text().filter(lambda text: "{" not in text))
def test_an_action_is_the_last_whole_object_of_a_turn(before, action, after):
    text = f'{{"an": "earlier one"}} {before.replace("{", "{ x")}\n{json.dumps(action)}{after}'
    assert action_of(text, {"properties": {"a": {}, "b": {}}}) == action


def test_verifiers_stays_local_and_keeps_the_models_code_off_the_host_unless_asked():
    parrot = {"taskset": {"id": "parrot"}}
    judged = {"taskset": {"id": "parrot", "task": {"judges": [{"id": "reference"}]}}}
    shell = parrot | {"agent": {"harness": {"id": "bash"}}}
    cases = [
        (parrot, False, "^subprocess null$"),
        (parrot | {"agent": {"runtime": {"type": "docker"}}}, False, "^docker bash$"),
        (shell, False, "harness bash .* KEY.allow_host_code=true"),
        (shell, True, "^subprocess bash$"),
        ({"taskset": {"id": "runs_tests"}}, False, "task's passes may run what the model wrote"),
        ({"taskset": {"id": "has_tools"}}, False, "tools of Shell would run here"),
        (judged, True, r"KEY\.env\.taskset\.task\.judges\.0 would call a hosted model"),
        (parrot | {"id": "user_sim"}, True, "exactly one of the agents"),
    ]
    configs = json.dumps([case[:2] for case in cases])
    command = [VERIFIERS / "python", USER / "verifiers_configs.py", configs]
    variables = os.environ | {"PYTHONPATH": str(HOST_PACKAGE)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, (*_, expected) in zip(done.stdout.splitlines(), cases, strict=True):
        assert re.search(expected, line)


def test_verifiers_scores_its_tasks_and_a_failure_or_the_end_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(USER)
    before = set(psutil.Process().children(recursive=True))
    settings = adapter("verifiers", python=VERIFIERS / "python", env={"taskset": {"id": "parrot"}})
    with stage(tmp_path, *settings) as play:
        files = play.runner.agents.generated
        train, test = (files[f"env:environment/{split}"]() for split in ("train", "test"))
        words = [row["extra_info"]["task"]["word"] for row in train + test]
        assert (len(train), len(test), len(set(words))) == (16, 4, 20)
        right, wrong, failed = play.play(train[:3], [[words[0]], ["other"], ["raise"]])
        play.start(train[:1])
        wait_until(lambda: play.runner.take_events(0.1))  # Its harness waits for the model.
        started = set(psutil.Process().children(recursive=True)) - before
        folders = [each.cwd() for each in started if "runtimes/subprocess" in each.cwd()]
    assert f"Say {words[0]}." in play.tokenizer.decode(right.prompt.ids)
    assert right.episode.score == {"score": 2.0, "repeats": 1.0, "letters": len(words[0])}
    assert wrong.episode.score["score"] == 0
    assert "no luck" in failed.episode.failure and not failed.episode.fatal
    assert folders and not any(map(os.path.exists, folders)), "its runtime has been stopped"
    assert not any(each.is_running() for each in started)


def test_a_published_environment_of_each_package_trains_in_one_run_from_a_config(
    server, models, job, tmp_path
):
    """These are reasoning-gym's chain_sum, OpenEnv's echo, and verifiers' taskset for OpenEnv."""
    init = [OPENENV / "openenv", "init", "echo", "--output-dir", tmp_path]
    subprocess.run(init, check=True, capture_output=True, env={"PATH": ""})  # Without uv, no lock.
    serve = f"{OPENENV}/uvicorn --app-dir {tmp_path} echo.server.app:app --port {{port}}"
    taskset = {"id": "openenv", "base_url": f"{server}/notes", "resets": [{"seed": 0}]}
    settings = job(
        models("llama", max_position_embeddings=2048),
        data__train_files="null",
        data__val_files="[]",
        data__train_batch_size=3,
        data__max_prompt_length=1800,
        data__max_response_length=6,
        custom_reward_function__path="null",
        rollout__n=2,
        rollout__agent__train_tasks=1,
        rollout__multi_turn__max_assistant_turns=1,
        steps=1,
    )
    settings += adapter("reasoning_gym", "sums", task="chain_sum")
    settings += adapter("openenv", "echo", command=serve, prompt="Talk.")
    settings += adapter("verifiers", "vf", python=VERIFIERS / "python", env={"taskset": taskset})
    ranks.run(1, ranks.just_fit, settings)
    lines = tiny.read_lines(tmp_path / "samples/1.jsonl")
    assert len(lines) == 6 and not any(line.get("failure") for line in lines), lines
    by_source = {line["data_source"]: line for line in lines}
    assert "State the final answer" in by_source["reasoning_gym/chain_sum"]["input"]
    assert "action_schema" in by_source["vf"]["input"]
    echoed = [line for line in lines if line["data_source"] == "echo"]
    assert all(0 < line["score"] <= 1 for line in echoed)
