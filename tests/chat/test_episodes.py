"""Episodes and rewards under real templates, with real tools and scripted turns."""

import re

import pytest

from hybrid3d.monitor.advice import Advice
from hybrid3d.monitor.episodes import episode_metrics
from hybrid3d.rewards import compute_score
from hybrid3d.rewards.arguments import content_of, response_for
from hybrid3d.rewards.model import text_to_score
from hybrid3d.rewards.pool import reward_functions
from hybrid3d.rewards.responses import ResponseReader
from tests import tiny
from tests.agents.scripted import ROLLOUT, TOOLS, USER, replies, stage
from tests.agents.scripted import call as hermes_call
from tests.chat import real
from tests.chat.real import call

ROW = tiny.row("Take notes.")
ONE_CALL = "llama3_2", "gptoss"
THINKS = "qwen3", "qwen3_5_think", "glm4moe", "gptoss", "mistral_medium_3_5"


def sft_turns(found, messages, tools):
    (row,) = real.load(found.chat, found.folder, {"messages": messages, "tools": tools})
    return real.trained_runs(row)


@pytest.mark.parametrize(
    "name",
    [
        *THINKS,
        "qwen3_5_nothink",
        "llama3_2",
        "mistral_nemo",
        "deepseekv3_v2",
        "kimi_k2",
        "olmo3_instruct",
    ],
)
def test_an_episode_makes_the_calls_that_sft_trains_in_the_same_context(name, tmp_path):
    texts = ["it ends at </tool_call> here", "1"][: 1 if name in ONE_CALL else 2]
    thought = {"reasoning_content": "hm" if name in THINKS else ""}
    said = []
    for round_texts in texts, ["again"]:
        calls = [call("echo", {"text": text}) for text in round_texts]
        said.append({"role": "assistant", "content": "", "tool_calls": calls} | thought)
        said += [{"role": "tool", "content": text} for text in round_texts]
    said.append({"role": "assistant", "content": "Done.", "tool_calls": []} | thought)
    with stage(tmp_path, *TOOLS, family=name) as found:
        turns = sft_turns(found, ROW["prompt"] + said, list(found.runner.toolbox.schemas.values()))
        (episode,) = found.play([ROW], [[turn for _, turn in turns]])
    assert episode.episode.events["tool_calls"] == len(texts) + 1
    assert not episode.episode.events["broken_calls"] and episode.finish_reason == "stop"
    for got, (wanted, _) in zip(found.contexts[0], turns, strict=True):
        got, wanted = (found.chat.decode(each) for each in (got, wanted))
        if name == "olmo3_instruct":  # An episode keeps the EOS with which the model ended a turn.
            got = got.replace("<eos>", "<|im_end|>")
        assert got.rstrip() == wanted.rstrip()

    def gist(message):
        functions = [each["function"] for each in message.get("tool_calls", [])]
        return message["role"], message.get("reasoning_content"), message["content"], functions

    assert list(map(gist, episode.extra_fields["response_messages"])) == list(map(gist, said))


def test_a_reply_has_the_id_that_mistral_gave_its_call_or_else_one_that_fits(tmp_path):
    turn = '[TOOL_CALLS][{"name": "echo", "arguments": {"text": "a"}%s}]'
    scripts = [[turn % own] for own in (', "id": "abcDEF123"', ', "id": "call_0a1b2c3d4e5f"', "")]
    with stage(tmp_path, *TOOLS, family="mistral_nemo") as found:
        texts = [replies(found, each) for each in found.play([ROW] * 3, scripts)]
    ids = [re.fullmatch(r'.*"call_id": "([A-Za-z0-9]{9})".*', text)[1] for text in texts]
    assert ids[0] == "abcDEF123"


def test_a_prompt_may_begin_with_the_assistants_greeting(tmp_path):
    greeting = [{"role": "system", "content": "Help."}, {"role": "assistant", "content": "Hello!"}]
    turn = "</think><tool_call><function=echo><parameter=text>a</parameter></function></tool_call>"
    with stage(tmp_path, *TOOLS, family="qwen3_5_think") as found:
        (episode,) = found.play([ROW | {"prompt": greeting + ROW["prompt"]}], [[turn]])
    assert "<tool_response>\na\n" in replies(found, episode)


def test_gemma_has_no_role_for_tools_and_gets_their_replies_as_a_users_message(tmp_path):
    with stage(tmp_path, *TOOLS, family="gemma3") as found:
        (episode,) = found.play([ROW], [[hermes_call("echo", text="a") * 2]])
    assert replies(found, episode) == (
        "\n<start_of_turn>user\n<tool_response>\na\n</tool_response>\n<tool_response>\na\n"
        "</tool_response><end_of_turn>\n<start_of_turn>model\n"
    )


def test_all_calls_run_by_default_and_one_over_a_users_limit_gets_an_error(tmp_path):
    script = [hermes_call("echo", text="first") + hermes_call("echo", text="second")]
    told = []
    for limit in [], [f"{ROLLOUT}.multi_turn.max_parallel_calls=1"]:
        with stage(tmp_path, *TOOLS, *limit, family="qwen2_5") as found:
            (episode,) = found.play([ROW], [script])
        told.append([each["content"] for each in episode.extra_fields["response_messages"][1:3]])
        assert episode.episode.events.get("dropped_calls", 0) == len(limit)
    assert told[0] == ["first", "second"] and told[1][0] == "first"
    assert re.fullmatch("Error .*'echo': it was not run, as the limit .* is 1", told[1][1])


def test_by_default_a_reply_is_cut_only_to_leave_the_episode_room_for_an_answer(tmp_path):
    scripts = [[hermes_call("echo", text="a b ", times=times), "So."] for times in (100, 10**5)]
    with stage(tmp_path, *TOOLS) as found:
        whole, cut = found.play([ROW] * 2, scripts)
    assert "a b " * 100 in replies(found, whole) and "truncated_replies" not in whole.episode.events
    assert (
        "...(truncated)..." in replies(found, cut) and cut.episode.events["truncated_replies"] == 1
    )
    assert 600 < cut.length < 750 and cut.finish_reason == "stop" and cut.text.endswith("So.")


def test_calls_in_another_format_count_as_broken_and_get_a_warning_in_the_first_step(tmp_path):
    scripts = [
        [hermes_call("echo", text="a")],
        ["No echo."],
        ['{"name": "echo", "parameters": {"text": "a"}}'],
    ]
    with stage(tmp_path, *TOOLS, family="llama3_2") as found:
        other, none, read = found.play([ROW] * 3, scripts)
    assert (other.episode.events["broken_calls"], none.episode.events["broken_calls"]) == (1, 0)
    for episodes, warns in ([other, none], True), ([none], False), ([other, read], False):
        advice = Advice(generates=True, on_gpu=False).after_step(episode_metrics(episodes, False))
        assert any("none could be read" in text for text in advice) == warns


def test_a_built_in_scorer_reads_only_what_the_model_wrote(tmp_path):
    row = tiny.row("How many?", "72", "openai/gsm8k")
    asks = hermes_call("echo")
    (tools := tmp_path / "tools.py").write_text(
        "from hybrid3d.agents import function_tool\n"
        f"function_tool(schema={real.tool('echo')})(lambda **_: '#### 72')"
    )
    setting = f"{ROLLOUT}.multi_turn.function_tool_path={tools}"
    with stage(tmp_path, setting, TOOLS[2]) as found:
        episodes = found.play([row] * 2, [[asks, "I do not know."], [asks, "#### 72"]])
    (built_in,) = reward_functions(found.config)
    given = [
        response_for(found.config, built_in, (), each, content_of(each, ())) for each in episodes
    ]
    assert [compute_score(*arguments[:4]) for arguments in given] == [0, 1]
    assert compute_score("openai/gsm8k", episodes[0].text, "72") == 1, "a user's text has replies"


@pytest.mark.parametrize("name", ["glm4moe", "gptoss", "mistral_nemo", "kimi_k2", "qwen3_5_think"])
def test_an_openai_client_gets_each_familys_calls_and_extends_its_sequence(name, tmp_path):
    from tests.agents.user.openai_agents import TOOLS as offered

    thought = {"reasoning_content": "hm"} if name in THINKS else {}
    messages = [{"role": "system", "content": "Use tools."}, *ROW["prompt"]]
    messages.append({"role": "assistant", "tool_calls": [call("double", {"a": 21})]} | thought)
    messages += [
        {"role": "tool", "content": "42"},
        {"role": "assistant", "content": "It is 42."} | thought,
    ]
    function = f"{ROLLOUT}.agent.function={USER / 'openai_agents.py'}:with_tools"
    with stage(tmp_path, function, family=name) as found:
        turns = sft_turns(found, messages, offered)
        (episode,) = found.play([ROW | {"scores": 1}], [[turn for _, turn in turns]])
    assert not episode.failed, episode.episode.failure
    assert episode.episode.score["said"] == "It is 42." and not episode.episode.segments
    assert [found.chat.decode(each).rstrip() for each in found.contexts[0]] == [
        found.chat.decode(context).rstrip() for context, _ in turns
    ]


@pytest.mark.parametrize("name", [*THINKS, "olmo3_think", "deepseekv3_training", "glm4_7"])
def test_a_reward_can_tell_thought_from_answer(name, tmp_path):
    chat, answer = real.chat_for(name), {"reasoning_content": "3, or 4", "content": "It is 5."}
    row = {"messages": [*ROW["prompt"], {"role": "assistant"} | answer]}
    ((context, turn),) = real.trained_runs(*real.load(chat, tmp_path, row))
    whole, cut = (tiny.trajectory(0, context, ids) for ids in (turn, turn[: -len(turn) // 2]))
    ResponseReader(chat).read([whole, cut])
    (message,) = whole.extra_fields["response_messages"]
    assert message == {"role": "assistant", "tool_calls": []} | answer
    assert "5" not in cut.extra_fields["response_messages"][0]["content"]

    whole.prompt = whole.prompt._replace(messages=ROW["prompt"])
    judged = text_to_score(real.chat_for("qwen3"), whole)
    assert judged.endswith("assistant\n<think>\n3, or 4\n</think>\n\nIt is 5.<|im_end|>\n")


def test_a_reward_model_does_not_read_the_names_of_gpt_osss_channels():
    chat = real.chat_for("gptoss")
    (ids,) = chat.encode(["<|channel|>final<|message|>It is 5.<|return|>"])
    ResponseReader(chat).read([response := tiny.trajectory(0, [1], ids)])
    response.prompt = response.prompt._replace(messages=ROW["prompt"])
    assert text_to_score(real.chat_for("qwen2_5"), response).endswith("\nIt is 5.<|im_end|>\n")
