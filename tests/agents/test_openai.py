"""Agents that use the real `openai` package, with scripted turns."""

import os
import socket
import time
from urllib.parse import urlsplit

import psutil
import pytest

from hybrid3d.agents import runner
from hybrid3d.batch.segments import split
from hybrid3d.errors import InputError, RunError
from tests import tiny
from tests.agents.scripted import ROLLOUT, TEMPLATES, USER, call, replies, stage

ROW = tiny.row("Double 21.")
WORKERS = f"{ROLLOUT}.agent.function_workers"
here_and_in_workers = pytest.mark.parametrize("workers", [f"{WORKERS}=0", f"{WORKERS}=2"])


def agent(name):
    return f"{ROLLOUT}.agent.function={USER / 'openai_agents.py'}:{name}"


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_request_that_extends_the_last_extends_its_ids(family, tmp_path):
    script = [f"<think>so</think> {call('double', a=21)}\n{call('double', a=4)}", "It is 42."]
    with stage(tmp_path, agent("with_tools"), family=family) as found:
        plain, streamed = found.play([ROW, ROW | {"stream": 1, "scores": 1}], [script] * 2)
    first, second = map(found.spelt_out, script)
    for episode, contexts in zip((plain, streamed), found.contexts, strict=True):
        assert not episode.failed, episode.episode.failure
        ids, mask, *_ = episode.tokens
        assert ids[mask].tolist() == first + second and not episode.episode.segments
        assert contexts[1] == [*episode.prompt.ids, *ids[: -len(second)]]
        assert "42" in replies(found, episode) and "8" in replies(found, episode)
        assert "Use tools." in found.tokenizer.decode(episode.prompt.ids)
    assert (plain.episode.score, plain.text) == (None, "It is 42.")
    assert streamed.episode.score == {"score": 0.25, "said": "It is 42."}


@here_and_in_workers
def test_a_rewritten_history_starts_another_sequence(workers, tmp_path):
    with stage(tmp_path, agent("summarizing"), workers) as found:
        (episode,) = found.play([ROW], [["ab", "cde", "f"]])
    first, second = split(episode)
    assert first.tokens.ids[first.tokens.mask].tolist() == found.spelt_out("ab") + found.spelt_out(
        "cde"
    )
    assert second.prompt_ids.tolist() == found.contexts[0][2]
    assert (
        second.tokens.ids.tolist() == found.spelt_out("f")
        and episode.episode.score["score"] == 1 / 7
    )


@here_and_in_workers
def test_an_agent_that_goes_on_past_a_limit_is_scored_on_what_it_has(workers, tmp_path):
    with stage(
        tmp_path, agent("with_tools"), workers, f"{ROLLOUT}.multi_turn.max_assistant_turns=3"
    ) as found:
        scorable = ROW | {"data_source": "openai/gsm8k"}
        rows = [scorable, scorable | {"max_response_length": 100}, ROW]
        by_turns, by_tokens, unscorable = found.play(rows, [[call("double", a=1)] * 9] * 3)
    assert "there is no reward function" in unscorable.episode.failure
    assert not (by_turns.failed or by_tokens.failed)
    assert (by_turns.num_turns, by_turns.finish_reason) == (6, "length")
    assert by_tokens.length <= 100 and by_tokens.finish_reason == "length"


def test_the_endpoint_is_on_loopback_needs_a_running_episodes_key_and_closes(tmp_path):
    with stage(tmp_path, agent("probing")) as found:
        earlier = found.play([ROW], [[]])[0].episode.score
        seen = found.play([ROW | {"key": earlier["key"]}], [[]])[0].episode.score
    statuses = {"wrong key": 401, "earlier key": 401, "penalty": 400, "several": 400, "fine": "do"}
    assert {name: seen[name] for name in statuses} == statuses
    address = urlsplit(seen["url"])
    assert address.hostname == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((address.hostname, address.port))


def test_a_request_that_is_retried_is_sampled_once(tmp_path):
    def slowly():
        time.sleep(4)
        yield "late"

    with stage(tmp_path, agent("impatient")) as found:
        (episode,) = found.play([ROW], [slowly()])
    assert (episode.text, len(found.contexts[0]), episode.episode.segments) == ("late", 1, [])


def test_an_answer_that_the_agent_never_got_is_not_trained_on(tmp_path):
    def slowly():
        time.sleep(4)
        yield from ["never seen", "seen"]

    with stage(tmp_path, agent("changing_its_mind")) as found:
        (episode,) = found.play([ROW | {"gives_up": 1}], [slowly()])
    assert (episode.text, len(found.contexts[0]), episode.episode.segments) == ("seen", 2, [])
    assert episode.tokens.ids.tolist() == found.spelt_out("seen")
    ends = episode.prompt.ids.tolist().count(found.tokenizer.eos_token_id)
    assert ends == 2, "those of the system's and the user's message, and no forged one"


@here_and_in_workers
@pytest.mark.parametrize(("policy", "trained"), [("zero", 3), ("skip", 0)])
def test_a_failed_episode_keeps_its_turns_only_if_it_is_to_score_zero(
    policy, trained, workers, tmp_path
):
    with stage(
        tmp_path, agent("changing_its_mind"), workers, f"{ROLLOUT}.agent.on_failure={policy}"
    ) as found:
        (episode,) = found.play([ROW | {"divisor": 0}], [["ab"]])
    assert "ZeroDivisionError" in episode.episode.failure and episode.trained_length == trained


def test_an_agent_that_blocks_the_event_loop_ends_the_run_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "BLOCKED_WARNING_S", 0)
    with (
        stage(tmp_path, agent("blocking"), f"{ROLLOUT}.agent.timeout=0.5") as found,
        pytest.raises(RunError, match="blocks the event loop"),
    ):
        found.play([ROW], [[]])


def test_a_worker_runs_all_its_episodes_at_once_and_ends_with_the_run(tmp_path):
    with stage(tmp_path, agent("waiting"), f"{WORKERS}=1") as found:
        (episode,) = found.play([ROW | {"seconds": 0}], [[]])
        asked = []
        slots = found.start([ROW] * 150)
        while len(asked) < len(slots):  # None is answered, so none makes room for another.
            events = found.runner.take_events(30)
            assert events
            asked += events
    process = int(episode.episode.score["score"])
    assert process != os.getpid() and not psutil.pid_exists(process)


def test_a_worker_that_dies_ends_the_run_and_plays_no_episode_twice(tmp_path):
    rows = [ROW | {"seconds": 1, "ending": "crash"}, ROW | {"seconds": 60}]
    zero = f"{ROLLOUT}.agent.on_failure=zero"
    with stage(tmp_path, agent("waiting"), f"{WORKERS}=1", zero) as found:
        lost = found.play(rows, [[], []])
    assert [len(each) for each in found.contexts] == [1, 1]
    assert all(each.episode.fatal and not each.trained_length for each in lost)


@here_and_in_workers
def test_an_episode_that_hangs_or_exits_cleans_up_and_fails_alone(workers, tmp_path):
    hanging = {"seconds": 600, "leaves": str(tmp_path / "cleaned up")}
    rows = [ROW | hanging, ROW | {"seconds": 0, "ending": "exit"}, ROW | {"seconds": 1}]
    with stage(tmp_path, agent("waiting"), workers, f"{ROLLOUT}.agent.timeout=6") as found:
        hung, exited, other = found.play(rows, [[]] * 3)
        assert (tmp_path / "cleaned up").exists()
        (later,) = found.play(rows[2:], [[]])
    assert "agent.timeout" in hung.episode.failure and "SystemExit" in exited.episode.failure
    assert not (hung.episode.fatal or exited.episode.fatal or other.failed)
    assert later.episode.score == other.episode.score


@here_and_in_workers
def test_episodes_clean_up_when_the_run_ends(workers, tmp_path):
    with stage(tmp_path, agent("waiting"), workers) as found:
        rows = [ROW | {"seconds": 600, "leaves": str(tmp_path / "cleaned up")}]
        found.start(rows)
        (request,) = found.runner.take_events(30)
        found.answer(request, "done")
        time.sleep(2)
    assert (tmp_path / "cleaned up").exists()


def test_workers_report_a_function_that_does_not_exist(tmp_path):
    with (
        pytest.raises(InputError, match="absent"),
        stage(tmp_path, agent("absent"), f"{WORKERS}=1"),
    ):
        pass
