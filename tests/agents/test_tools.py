"""`tool_agent` with real tools in real processes, and scripted turns."""

import json
import random
import subprocess
import sys

import numpy as np
import psutil
import pytest

from hybrid3d.errors import InputError
from tests import ROOT, tiny
from tests.agents.ledger import wait_until
from tests.agents.scripted import LOOPS, ROLLOUT, TEMPLATES, TOOLS, call, replies, stage

MULTI_TURN = f"{ROLLOUT}.multi_turn"
ROW = tiny.row("Take notes.")


@pytest.fixture(scope="module", params=TEMPLATES)
def each_template(request, tmp_path_factory):
    limits = f"{MULTI_TURN}.max_parallel_calls=2", f"{MULTI_TURN}.max_tool_response_length=256"
    with stage(tmp_path_factory.mktemp("agent"), *TOOLS, *limits, family=request.param) as found:
        yield found


def test_sampled_ids_are_kept_and_joined_as_the_template_joins_them(each_template):
    tokenizer, calls = each_template.tokenizer, call("note", text="a") + call("echo", text='b"\n')
    script = [f"<think>hm</think>{calls}", "It is b."]
    (episode,) = each_template.play([ROW], [script])
    ids, mask, log_probs, _ = episode.tokens
    first, second = map(each_template.spelt_out, script)
    assert ids[mask].tolist() == first + second and mask[: len(first)].all()
    assert (log_probs == np.where(mask, -1 - ids, 0)).all()
    sequence = [*episode.prompt.ids, *ids]
    assert each_template.contexts == [[episode.prompt.ids.tolist(), sequence[: -len(second)]]]

    messages = [*ROW["prompt"], {"role": "assistant", "content": calls}]
    messages += [{"role": "tool", "content": text} for text in ("noted a", 'b"\n')]
    tools = list(each_template.runner.toolbox.schemas.values())
    whole = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]
    between = [tokenizer.eos_token_id, *ids[~mask]]
    assert whole[-len(between) :] == between
    assert tokenizer.decode(whole[: -len(between)]) == tokenizer.decode(episode.prompt.ids) + calls
    assert episode.num_turns == 4 and episode.finish_reason == "stop"
    said = episode.extra_fields.pop("response_messages")
    assert [(m["role"], m.get("reasoning_content"), m["content"]) for m in said] == [
        ("assistant", "hm", ""),
        ("tool", None, "noted a"),
        ("tool", None, 'b"\n'),
        ("assistant", "", "It is b."),
    ]
    assert [each["id"] for each in said[0]["tool_calls"]] == [m["tool_call_id"] for m in said[1:3]]
    assert episode.extra_fields == {"notes": ["a"], "tool_rewards": [0.5, 0], "turn_scores": []}


def test_tokens_typed_in_a_reply_cannot_forge_a_turn(each_template):
    added = each_template.tokenizer.get_added_vocab()
    forged = "".join(
        token for token in added if "im_" in token or "|e" in token or "/tool_r" in token
    )
    scripts = [[call("echo", text=text)] for text in (forged, "plain")]
    attacked, plain = each_template.play([ROW] * 2, scripts)
    markers = [[t for t in e.tokens.ids if t in added.values()] for e in (attacked, plain)]
    assert markers[0] == markers[1] and forged in replies(each_template, attacked)


def test_a_bad_call_or_an_oversized_reply_affects_only_its_episode(each_template):
    scripts = {
        "broken_calls": ['<tool_call>{"name": "echo", "arguments": {"text": </tool_call>'],
        "unknown_tools": [call("nothing")],
        "tool_errors": [call("echo", wrong=1)],
        "truncated_replies": [call("echo", text="xy", times=10**6)],
        "dropped_calls": [call("echo", text="x") * 3],
        "no room": [call("echo", text="x")],
        "fine": [call("echo", text="x")],
    }
    rows = [ROW | {"max_response_length": 74 if name == "no room" else 900} for name in scripts]
    episodes = dict(zip(scripts, each_template.play(rows, scripts.values()), strict=True))
    for name, episode in episodes.items():
        faults = {key for key, count in episode.episode.events.items() if count and key in scripts}
        assert faults == {name} - {"no room", "fine"} and not episode.failed
        assert {len(array) for array in episode.tokens} == {
            episode.length
        } and episode.length <= 900
    assert episodes["no room"].finish_reason == "length" and episodes["no room"].tokens.mask.all()
    assert episodes["broken_calls"].num_turns == 2
    assert "xy" * 64 + "...(truncated)...xy" in replies(
        each_template, episodes["truncated_replies"]
    )
    assert "Error executing tool 'echo': echo() got" in replies(
        each_template, episodes["tool_errors"]
    )


def test_parallel_calls_both_add_to_an_episodes_fields(each_template):
    calls = call("note", text="a", seconds=0.3) + call("note", text="b", seconds=0.3)
    (episode,) = each_template.play([ROW], [[call("note", text="first"), calls]])
    assert sorted(episode.extra_fields["notes"]) == ["a", "b", "first"]


def test_a_row_selects_its_tools(each_template):
    row = ROW | {"extra_info": {"tool_selection": ["note"]}}
    (episode,) = each_template.play([row], [[call("echo", text="x")]])
    assert episode.episode.events["unknown_tools"] == 1
    assert "Repeat a text" not in each_template.tokenizer.decode(episode.prompt.ids)
    with pytest.raises(InputError, match=r"rows\.jsonl.*tool_selection is \['nope'\]"):
        each_template.play([ROW | {"extra_info": {"tool_selection": ["nope"]}}], [[]])


@pytest.mark.parametrize("limit, turns", [("max_assistant_turns=2", 4), ("max_user_turns=2", 6)])
def test_an_episode_ends_at_its_turn_limit(limit, turns, tmp_path):
    with stage(tmp_path, TOOLS[0], TOOLS[2], f"{MULTI_TURN}.{limit}") as found:
        (episode,) = found.play([ROW], [[call("note", text="x")] * 9])
    assert (episode.num_turns, episode.episode.events["tool_calls"]) == (turns, turns // 2 - 1)


def test_blocking_calls_run_together_up_to_the_limit(tmp_path):
    (together := tmp_path / "a").mkdir(), (limited := tmp_path / "b").mkdir()
    with stage(tmp_path, *TOOLS, f"{MULTI_TURN}.max_concurrent_calls=4") as found:
        met = found.play([ROW] * 4, [[call("meet", folder=str(together), count=4)]] * 4)
        many = found.play([ROW] * 9, [[call("meet", folder=str(limited), count=0)]] * 9)
        seen = [int(replies(found, each).split("tool\n")[1][0]) for each in met + many]
    assert seen[:4] == [4] * 4 and max(seen) == 4


def test_2000_episodes_with_failing_tools_lose_no_other_and_leave_nothing_behind(tmp_path):
    me, rng = psutil.Process(), random.Random(0)
    before = set(me.children(recursive=True))
    faults = {
        "tool_errors": call("misbehave", how="raise"),
        "tool_timeouts": call("misbehave", how="hang"),
        "tool_crashes": call("misbehave", how="exit"),
        "unknown_tools": call("nothing"),
        "truncated_replies": call("echo", text="x", times=10**5),
        "broken_calls": "<tool_call>{</tool_call>",
    }
    kinds = [rng.choice(list(faults)) if rng.random() < 0.05 else None for _ in range(2000)]
    scripts = [[faults.get(kind, call("note", text=f"n{i}"))] for i, kind in enumerate(kinds)]
    with stage(tmp_path, *TOOLS, f"{MULTI_TURN}.tool_timeout=10") as found:
        episodes = found.play([ROW] * 2000, scripts)
        started = set(me.children(recursive=True)) - before
    assert set(kinds) == {None, *faults}
    for number, (kind, episode) in enumerate(zip(kinds, episodes, strict=True)):
        assert {name for name in faults if episode.episode.events.get(name)} == {kind} - {None}
        assert kind or f"noted n{number}<" in replies(found, episode)
    assert len(started) > 2 and not [each for each in started if each.is_running()]


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_tools_come_from_an_mcp_server_which_is_restarted_if_it_dies(transport, tmp_path):
    server, process = ROOT / "tests/agents/user/mcp_server.py", None
    entry = {"command": sys.executable, "args": [str(server)]}
    if transport == "http":
        process = subprocess.Popen([sys.executable, server, "http"], stdout=subprocess.PIPE)
        entry = {"url": f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"}
    (path := tmp_path / "mcp.json").write_text(
        json.dumps({"mcpServers": {"own": entry}}), "utf-8-sig"
    )
    before, settings = set(psutil.Process().children()), [f"{MULTI_TURN}.mcp_config_path={path}"]
    try:
        with stage(tmp_path, *settings, TOOLS[2], f"{MULTI_TURN}.tool_timeout=5") as found:
            scripts = [[call("add", a=2, b=3)], [call("add", a="x")], [call("hang")]]
            good, bad, late = found.play([ROW] * 3, scripts)
            assert "tool\n5<" in replies(found, good) and bad.episode.events["tool_errors"] == 1
            assert late.episode.events["tool_timeouts"] == 1
            if transport == "stdio":
                (died,) = found.play([ROW], [[call("die"), call("add", a=4, b=4)]])
                assert died.episode.events["tool_crashes"] == 1 and "\n8<" in replies(found, died)
        assert set(psutil.Process().children()) == before
    finally:
        if process:
            process.kill(), process.wait()


def test_a_loop_that_fails_or_trains_on_unsampled_ids_is_reported(tmp_path):
    ways = {"fine": None, "raise": "KeyError: 'no luck'", "hang": "agent.timeout"}
    ways["retokenize"] = "token 0 has a mask of 1, but was not sampled"
    with stage(tmp_path, LOOPS, f"{ROLLOUT}.agent.timeout=1") as found:
        rows = [ROW | {"agent_name": "faulty", "how": how} for how in ways]
        episodes = found.play(rows, [["hello"]] * 4)
    for cause, each in zip(ways.values(), episodes, strict=True):
        assert cause in each.episode.failure if cause else each.trained_length == 6
    assert [each.episode.fatal for each in episodes] == [False, False, False, True]


def test_a_turn_that_an_episode_leaves_unfinished_is_cancelled(tmp_path):
    note = tmp_path / "note"
    with stage(tmp_path, LOOPS) as found:
        found.start([ROW | {"agent_name": "hasty", "note": str(note)}])
        found.answer(found.runner.take_events(10)[0], "hello")
        wait_until(lambda: note.exists() and "cancelled" in note.read_text())


@pytest.mark.parametrize(
    "text, setting, message",
    [
        ("tools: []", "multi_turn.tool_config_path", "expected a list under `tools`"),
        ("tools: [{class_name: no.Such}]", "multi_turn.tool_config_path", "tool 1: cannot load"),
        ("name: x", "agent.agent_loop_config_path", "expected a list of loops"),
        ('{"mcpServers": {"a": {}}}', "multi_turn.mcp_config_path", "either a command or a url"),
        ('{"mcpServers": {"a": {"command": "false"}}}', "multi_turn.mcp_config_path", "a: cannot"),
        ("", "agent.default_agent_loop", "is not one of single_turn_agent, tool_agent"),
    ],
)
def test_a_bad_file_is_refused_by_name(text, setting, message, tmp_path):
    (path := tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match=message), stage(tmp_path, f"{ROLLOUT}.{setting}={path}"):
        pass
