"""A user's class as an environment: its tools and score, its faults, and that it is closed."""

import os
import signal
from collections import Counter
from functools import partial
from itertools import cycle, product

import pytest
from transformers.utils import get_json_schema

from hybrid3d.config import load_config
from hybrid3d.data.feed import PromptFeed
from hybrid3d.errors import InputError
from hybrid3d.rewards.model import text_to_score
from tests import tiny
from tests.agents.ledger import Ledger, wait_until
from tests.agents.scripted import ROLLOUT, TOOLS, USER, call, replies, stage
from tests.agents.user.environments import Tally
from tests.commands import command
from tests.forked_launcher import hybrid3d
from tests.ranks import ALONE, before

AGENT = f"{ROLLOUT}.agent"
FILE = USER / "environments.py"
METHODS = "reset", "use", "get_reward", "close"


def environment(name):
    return f"{AGENT}.environment={FILE}:{name}"


def sandboxes(folder):
    """Two environments, whose names are their classes'."""
    entry = "{type: '%s:%s', kwargs: {ledger: %s}}"
    return [
        f"{AGENT}.environments.{name}={entry % (FILE, name, folder / 'ledger')}"
        for name in ("Sandbox", "AsyncSandbox")
    ]


def test_a_class_written_for_trl_gets_trls_prompt_and_keeps_its_state_for_an_episode(tmp_path):
    rows = [tiny.row("Count.", start=10), tiny.row("Count.", start=20), {"start": 30}]
    scripts = [
        [call("add", amount=1) + call("add", amount=2), call("add", amount=-1)],
        [call("add", amount=1), call("add", amount=1), call("add", amount=5), "never said"],
        [],
    ]
    settings = environment("Tally"), f"{ROLLOUT}.multi_turn.max_assistant_turns=3"
    with stage(tmp_path, *settings, family="qwen2_5") as play:
        first, second, third = play.play(rows, scripts)
    schema = get_json_schema(Tally().add)
    del schema["function"]["return"]
    for episode, text in (first, "Count. It starts at 10."), (third, " It starts at 30."):
        messages = [{"role": "user", "content": text + "<|im_end|>"}]
        described = play.runner.environments["environment"].schemas
        assert described == {"add": schema}
        expected = play.tokenizer.apply_chat_template(
            messages, tools=list(described.values()), add_generation_prompt=True, tokenize=False
        )
        assert play.tokenizer.decode(episode.prompt.ids) == expected
        ends = episode.prompt.ids == play.tokenizer.eos_token_id
        assert ends.sum() == 2, "the marker in reset's text stays text"
    assert [each.episode.score["score"] for each in (first, third)] == [13, 30]
    assert second.episode.score["score"] == 27, "the last turn's call is made"
    said = replies(play, first)
    assert said.index("11") < said.index("13") < said.index("it only goes up")
    assert first.episode.events["tool_errors"] == 1 and first.episode.events["tool_calls"] == 3


def test_the_jobs_tools_are_offered_too_and_an_unscored_episode_goes_to_the_reward(tmp_path):
    with stage(tmp_path, environment("Unscored"), *TOOLS[:2], family="qwen2_5") as play:
        (episode,) = play.play([{"seed": 7}], [[call("note", text="kept")]])
    prompt = play.tokenizer.decode(episode.prompt.ids)
    assert "Be brief." in prompt and '"note"' in prompt and "user\n7<|im_end|>" in prompt
    assert episode.episode.events["tool_calls"] == 1 and "Error" not in replies(play, episode)
    assert episode.episode.score is None and not episode.failed
    assert "Be brief." in text_to_score(play.chat, episode), "a reward model sees the task"


def test_faults_in_one_in_twenty_of_2000_episodes_lose_no_other_and_leave_nothing(tmp_path):
    ways = "raise", "hang", "crash", "block", "deaf"
    cases = cycle(product(["Sandbox", "AsyncSandbox"], METHODS, ways))
    rows = [
        tiny.row("Go.", number=n, agent_name=["Sandbox", "AsyncSandbox"][n % 2])
        for n in range(2000)
    ]
    for row in rows[:400:4]:  # They come early, so that their time limits pass during the others.
        name, *fault = next(cases)
        row |= {"agent_name": name, "fault": fault, "has_child": True}
    limits = f"{AGENT}.timeout", f"{AGENT}.close_timeout", f"{ROLLOUT}.multi_turn.tool_timeout"
    settings = [*sandboxes(tmp_path), f"{AGENT}.max_environments=48"]
    with stage(tmp_path, *settings, *(f"{key}=15" for key in limits), family="qwen2_5") as play:
        episodes = play.play(rows, [[call("use")]] * len(rows))
        wait_until(lambda: not Ledger(tmp_path / "ledger").left_behind())
    ledger = Ledger(tmp_path / "ledger")
    assert len(ledger.made) == 2000
    for number, (row, episode) in enumerate(zip(rows, episodes, strict=True)):
        where, how = row.get("fault", (None, None))
        facts = episode.episode
        if where in (None, "close") or (where, how) == ("use", "raise"):
            assert not facts.failure, (row, facts.failure)
            assert (facts.score["number"], facts.score["uses"]) == (number, where != "use")
            assert facts.events.get("close_errors", 0) == (where == "close")
        else:
            cause = {"raise": "no luck", "crash": "died"}.get(how, "took over")
            assert cause in facts.failure and where in facts.failure and not facts.fatal
        process_lived = how not in ("crash", "deaf") or where == "close"
        assert ledger.closed[number] == process_lived, row


def test_no_more_objects_exist_at_once_than_the_limit_and_each_has_a_new_process(tmp_path):
    rows = [tiny.row("Go.", number=n, agent_name="Sandbox") for n in range(30)]
    with stage(tmp_path, *sandboxes(tmp_path), f"{AGENT}.max_environments=3") as play:
        slots = play.start(rows[:4])
        wait_until(lambda: len(Ledger(tmp_path / "ledger").made) == 3)
        for slot in slots:
            play.runner.cancel(slot)
        episodes = play.play(rows[4:], [[call("use")]] * 26)
    ledger = Ledger(tmp_path / "ledger")
    assert not any(each.failed for each in episodes)
    assert ledger.most_at_once == 3
    assert len({pid for pid, *_ in ledger.made.values()}) == len(ledger.made)


@pytest.mark.parametrize("ending", ["cancelled", "the run ends"])
def test_an_abandoned_episode_is_closed_whatever_it_was_doing(ending, tmp_path):
    faults = None, ["reset", "hang"], ["reset", "block"]
    cases = enumerate(product(["Sandbox", "AsyncSandbox"], faults))
    rows = [tiny.row("Go.", number=n, agent_name=a, fault=f, has_child=True) for n, (a, f) in cases]
    read = partial(Ledger, tmp_path / "ledger")
    with stage(tmp_path, *sandboxes(tmp_path), f"{AGENT}.close_timeout=600") as play:
        slots = play.start(rows)
        wait_until(lambda: len(read().made) == len(rows))
        if ending == "cancelled":
            for slot in slots:
                play.runner.cancel(slot)
            wait_until(lambda: not read().left_behind())
    assert read().closed == Counter(range(len(rows)))
    assert not read().left_behind()


def test_a_failed_close_fails_its_episode_only_if_failures_are_to_stop_the_run(tmp_path):
    row = tiny.row("Go.", number=0, agent_name="Sandbox", fault=["close", "raise"])
    with stage(tmp_path, *sandboxes(tmp_path), f"{AGENT}.on_failure=stop") as play:
        (episode,) = play.play([row], [[]])
    assert "no luck in close" in episode.episode.failure


def test_an_async_environments_tasks_run_between_its_methods(tmp_path):
    with stage(tmp_path, environment("Background")) as play:
        play.start([tiny.row("Go.", marker=str(tmp_path / "marker"))])
        wait_until((tmp_path / "marker").exists)


def test_without_a_data_file_the_rows_are_seeds_and_the_held_out_ones_are_others(tmp_path):
    sizes = f"{AGENT}.train_tasks=50", f"{AGENT}.val_tasks=5", "data.train_batch_size=5"
    with stage(tmp_path, environment("Unscored"), *sizes) as play:
        feed = PromptFeed(play.config, play.chat, 10**6, ALONE, agents=play.runner.agents)
    prompts = []
    feed.check_each(prompts.append)
    assert (feed.training_size, feed.validation_size) == (50, 5)
    assert len({each.columns["seed"] for each in prompts}) == 55
    assert load_config([environment("Unscored"), "data.train_files=a.jsonl"]).data.val_files == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([f"{AGENT}.environment=wordle"], "must be FILE.py:CLASS, .* or verifiers"),
        ([environment("Missing")], "environment: .* has no function or class 'Missing'"),
        ([environment("Taly")], "did you mean Tally"),
        ([environment("Undocumented")], "helper is a tool, unless its name begins with _"),
        ([environment("Sandbox")], "environment_kwargs does not fit .*'ledger'"),
        ([environment("Background")], "needs the column 'marker'.* set data.train_files"),
        ([environment("Unscored"), "data.train_files=env:x/train"], "have env:environment/train"),
        ([f"{AGENT}.environments.tool_agent.type={FILE}:Unscored"], "loop is named 'tool_agent'"),
    ],
)
def test_a_mistake_is_named_before_any_episode(settings, message, tmp_path):
    with pytest.raises(InputError, match=message), stage(tmp_path, *settings) as play:
        PromptFeed(play.config, play.chat, 10**6, ALONE, agents=play.runner.agents)


@pytest.mark.ranks
def test_check_shows_an_environments_prompt_reply_and_score(models, job, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.row("Count.", start=4)] * 4)
    settings = job(models("llama"), data__train_files=rows)
    calls = "--call", "add", '{"amount": 3}'
    status, output = command("check", *settings, environment("Tally"), *calls)
    assert status == 0, output
    assert "Count. It starts at 4." in output and "replies '7'" in output
    assert "{'score': 7.0, 'acc': 7} after those calls" in output
    assert "another prompt the second time" not in output
    status, output = command("check", *settings, environment("Tally"), *calls[:2], '{"sum": 3}')
    assert status == 2 and "the tool add failed" in output


def test_check_warns_of_a_reset_that_ignores_its_seed(models, job, tmp_path):
    code = "import uuid\nclass Fickle:\n    def reset(self): return uuid.uuid4().hex\n"
    (tmp_path / "fickle.py").write_text(code)
    setting = f"{ROLLOUT}.agent.environment={tmp_path / 'fickle.py'}:Fickle"
    status, output = command("check", *job(models("llama")), setting)
    assert status == 0 and "another prompt the second time" in output


def stopping(how, folder, rank):
    """Signal the launcher, or kill the rank, in an update during which environments are open."""
    from hybrid3d.runs.stopping import StopRequest
    from hybrid3d.training.engine import TrainableEngine

    def some_are_open():
        ledger = Ledger(folder / "ledger")
        return len(ledger.made) >= len(ledger.closed) + 4

    def stop(*_):
        wait_until(some_are_open)
        if how == signal.SIGKILL:
            os.kill(os.getpid(), how)
        os.kill(os.getppid(), how)
        wait_until(lambda: StopRequest.heard)

    before(TrainableEngine, "step", stop)


@pytest.mark.ranks
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_open_environments_are_closed_after_sigterm_and_when_the_rank_is_killed(
    how, models, job, tmp_path
):
    names = ["Sandbox", "AsyncSandbox"]
    rows = [tiny.row("Go.", agent_name=names[n % 2], has_child=True) for n in range(8)]
    for row in rows[2:]:
        row["fault"] = ["reset", "hang"]
    settings = job(
        models("llama", max_position_embeddings=512),
        data__train_files=tiny.write_rows(tmp_path / "rows.jsonl", rows),
        data__train_batch_size=2,
        data__shuffle=False,
        data__max_prompt_length=300,
        trainer__v1__trainer_mode="colocate_async",
        trainer__n_gpus_per_node=1,
    )
    fault = partial(stopping, how, tmp_path)
    ended = hybrid3d("train", *settings, *sandboxes(tmp_path), fault=fault)
    assert (ended.status, ended.left_behind) == (128 + how, 0), ended.output
    ledger = Ledger(tmp_path / "ledger")
    assert len(ledger.made) >= 12 and ledger.closed == Counter(list(ledger.made))
    assert not ledger.left_behind()
