"""Each API through its real SDK, with scripted turns."""

import asyncio
import json
import os
import re
import ssl
import sys
from contextlib import asynccontextmanager

import anthropic
import httpx2
import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid3d.agents.assembly import outputs_of
from hybrid3d.agents.endpoints import chat_completions, completions, fields, messages, responses
from hybrid3d.batch.segments import split
from hybrid3d.batch.turn import SamplingParams, Tokens, Turn
from hybrid3d.commands.bench.workloads import APIS
from tests import ROOT, tiny
from tests.agents.scripted import (
    AGENTS,
    CHAT_APIS,
    FRAMEWORKS,
    ROLLOUT,
    USER,
    call,
    replies,
    stage,
    tokenizer_like,
)
from tests.chat import real

FUNCTION = f"{ROLLOUT}.agent.function"
SOLVE = f"{FUNCTION}={USER / 'api_agents.py'}:solve"
SCRIPT = [f"<think>so</think>Well. {call('double', a=21)}\n{call('double', a=4)}", "It is 42."]
QUESTION = [{"role": "user", "content": "Go."}]
TOOL = {"name": "double", "parameters": {"type": "object"}}
STRICT = {"max_retries": 0, "_strict_response_validation": True}


def rows_for(apis, family, **more):
    tokenizer = tokenizer_like(family)
    words = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    return [
        tiny.row("Double 21.", source="openai/gsm8k", api=api, stream=stream, words=words, **more)
        for api in apis
        for stream in (False, True)
    ]


def trained(segment):
    return segment.tokens.ids[segment.tokens.mask].tolist()


@pytest.fixture
def play(tmp_path, monkeypatch):
    """play(agent, *texts) runs `agent(an OpenAI client, an Anthropic client)` as one episode."""

    def run(agent, *texts, family="qwen3"):
        async def function(row, base_url, api_key):
            options = {"base_url": base_url, "api_key": api_key} | STRICT
            async with (
                openai.AsyncOpenAI(**options) as first,
                anthropic.AsyncAnthropic(**options) as second,
            ):
                await agent(first, second)
            return 0

        monkeypatch.setattr(sys.modules[__name__], "function", function, raising=False)
        with stage(tmp_path, f"{FUNCTION}={__name__}.function", family=family) as found:
            (found.episode,) = found.play([tiny.row("Go.")], [texts])
        assert not found.episode.failed, found.episode.episode.failure
        return found

    return run


@asynccontextmanager
async def refused(status, match):
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match=match) as caught:
        yield caught
    assert caught.value.status_code == status


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3"])
def test_every_api_reuses_the_ids_that_were_sampled(family, tmp_path):
    rows = rows_for(AGENTS, family, reports=True)
    rows += rows_for(["on_the_agents_sdk"], family, reports=True, use_responses=False)
    rows += rows_for(["messages"], family, reports=True, without_v1=True)
    with stage(tmp_path, SOLVE, family=family) as found:
        episodes = found.play(rows, [SCRIPT] * len(rows))
    first, second = map(found.spelt_out, SCRIPT)
    for row, episode, contexts in zip(rows, episodes, found.contexts, strict=True):
        assert not episode.failed, (row["api"], episode.episode.failure)
        assert trained(episode) == first + second and not episode.episode.segments
        assert contexts[1] == [*contexts[0], *episode.tokens.ids[: -len(second)]]
        assert "42" in replies(found, episode) and "8" in replies(found, episode)
        seen = json.loads(episode.episode.score["seen"])
        if row["api"] in FRAMEWORKS:
            assert seen == ["It is 42."]
            continue
        assert seen[0][2:] == [len(contexts[0]), len(first)]
        assert seen[1] == ["", "It is 42.", len(contexts[1]), len(second)]
        if row["api"] in CHAT_APIS:
            assert contexts == found.contexts[0], "the model sees the same through each API"
            inline = ["", "<think>\nso\n</think>\n\nWell."]
            assert seen[0][:2] == (["so", "Well."] if family == "qwen3" else inline)


def test_a_history_that_was_never_sampled_renders_as_the_template_renders_it(play):
    function = {"name": "double", "arguments": {"a": 2}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "reasoning_content": "so", "content": "Well."}
        | {"tool_calls": [{"function": function}]},
        {"role": "tool", "content": "4"},
    ]
    items = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "input_text", "text": "Go."}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "so"}]},
        {"role": "assistant", "content": "Well."},
        {"type": "function_call", "call_id": "c", "name": "double", "arguments": '{"a": 2}'},
        {"type": "function_call_output", "call_id": "c", "output": "4"},
    ]
    blocks = [
        {"type": "thinking", "thinking": "so", "signature": "x"},
        {"type": "text", "text": "Well."},
        {"type": "tool_use", "id": "c", "name": "double", "input": {"a": 2}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "4"}]}

    async def agent(gpt, claude):
        await gpt.responses.create(model="", input=items, tools=[{"type": "function", **TOOL}])
        await claude.messages.create(
            model="",
            max_tokens=9,
            system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
            messages=[
                *QUESTION,
                {"role": "assistant", "content": blocks},
                {"role": "user", "content": [result]},
            ],
            tools=[{"name": "double", "input_schema": TOOL["parameters"]}],
        )

    found = play(agent)
    tools = [{"type": "function", "function": TOOL}]
    ids = found.tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True)
    assert found.contexts == [[ids["input_ids"]] * 2]


def test_two_responses_to_one_previous_response_train_its_tokens_once(play):
    async def agent(gpt, _):
        first = await gpt.responses.create(model="", input="Go.")
        await gpt.responses.create(model="", input="Go.")  # Only its thought is another.
        await gpt.responses.create(model="", input="Left.", previous_response_id=first.id)
        await gpt.responses.create(model="", input="Right.", previous_response_id=first.id)
        reference = {"type": "item_reference", "id": first.output[-1].id}
        counted = await gpt.responses.input_tokens.count(input=[*QUESTION, reference, *QUESTION])
        assert counted.input_tokens > first.usage.total_tokens
        assert first.usage.output_tokens_details.reasoning_tokens == 1

    texts = "<think>a</think>ok", "<think>b</think>ok", "left", "right"
    found = play(agent, *texts)
    first, other, left, right = map(found.spelt_out, texts)
    assert [trained(each) for each in split(found.episode)] == [other, first + left, right]
    prompt, _, _, branch = found.contexts[0]
    assert branch[: len(prompt + first)] == prompt + first


def test_chat_and_completions_return_the_sampled_ids_and_their_log_probs(play):
    seen = []

    async def agent(gpt, _):
        options = {"model": "", "extra_body": {"return_token_ids": True}}
        chat = options | {"messages": QUESTION, "logprobs": True, "top_logprobs": 0}
        whole = await gpt.chat.completions.create(**chat)
        async with gpt.chat.completions.stream(**chat) as stream:
            streamed = await stream.get_final_completion()
        for answer in whole, streamed:
            entries = answer.choices[0].logprobs.content
            pairs = [(entry.token, entry.logprob) for entry in entries]
            seen.append((answer.prompt_token_ids, pairs))
        assert len(whole.choices[0].token_ids) == 3
        (choice,) = (await gpt.completions.create(prompt=[[5, 6]], logprobs=0, **options)).choices
        pairs = zip(choice.logprobs.tokens, choice.logprobs.token_logprobs, strict=True)
        seen.append((choice.prompt_token_ids, list(pairs)))
        assert choice.token_ids == whole.choices[0].token_ids

    found = play(agent, "ab", "ab", "ab")
    pairs = list(zip(["a", "b", "<|im_end|>"], -1 - np.array(found.spelt_out("ab")), strict=True))
    assert seen == [(context, pairs) for context in found.contexts[0]]


def test_the_client_of_verifiers_extends_its_turns(play, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(real.PACKAGES)])
    from renderers.client import generate
    from renderers.qwen3 import Qwen3Renderer

    tokenizer = real.tokenizer_for("qwen3", eos="<|im_end|>")
    tokenizer.add_tokens(["<|endoftext|>"], special_tokens=True)
    renderer = Qwen3Renderer(tokenizer)
    monkeypatch.setattr(renderer, "get_stop_token_ids", lambda: [tokenizer.eos_token_id])
    answers = []

    async def agent(gpt, _):
        options = {"client": gpt, "renderer": renderer, "model": "policy", "messages": QUESTION}
        first = await generate(**options, cache_salt="1")
        ids = [*first["prompt_ids"], *first["completion_ids"], 7]
        more = {"routed_experts_prompt_start": 3, "max_tokens": 2}
        answers.extend([first, await generate(**options, prompt_ids=ids, sampling_params=more)])

    found = play(agent, "ab", "cde")
    assert [(each["content"], each["finish_reason"]) for each in answers] == [
        ("ab", "stop"),
        ("cd", "length"),
    ]
    ids, mask, log_probs, _ = found.episode.tokens
    assert ids.tolist() == [*answers[0]["completion_ids"], 7, *answers[1]["completion_ids"]]
    assert log_probs[mask].tolist() == [p for each in answers for p in each["completion_logprobs"]]


def test_a_text_that_leaves_out_the_stop_token_keeps_the_other_sampled_ids(play):
    async def agent(gpt, _):
        first = await gpt.completions.create(model="", prompt="Say")
        await gpt.completions.create(model="", prompt=f"Say{first.choices[0].text} again")
        await gpt.completions.create(model="", prompt="Say the other")

    found = play(agent, " the thing")
    prompt, extended, rewritten = found.contexts[0]
    encode = found.tokenizer.encode
    assert extended == prompt + found.spelt_out(" the thing")[:-1] + encode(" again")
    assert rewritten == encode("Say the other") and len(split(found.episode)) == 3


def test_each_api_says_why_a_turn_ended(play):
    async def agent(gpt, claude):
        ask = {"model": "", "messages": QUESTION}
        stopped = await claude.messages.create(max_tokens=9, stop_sequences=["x", "c"], **ask)
        assert (stopped.content[0].text, stopped.stop_sequence) == ("ab", "c")
        assert stopped.stop_reason == "stop_sequence"
        assert (await claude.messages.create(max_tokens=2, **ask)).stop_reason == "max_tokens"
        assert (await claude.messages.create(max_tokens=9, **ask)).stop_reason == "end_turn"
        cut = await gpt.responses.create(model="", input="Go.", max_output_tokens=2)
        assert (cut.output_text, cut.incomplete_details.reason) == ("ab", "max_output_tokens")
        text = await gpt.completions.create(model="", prompt="Go.", max_tokens=2)
        assert (text.choices[0].text, text.choices[0].finish_reason) == ("ab", "length")

    play(agent, *["abcd"] * 5)


def test_each_api_can_forbid_calls_or_allow_only_one(play):
    async def agent(gpt, claude):
        ask = {"model": "", "input": "Go.", "tools": [{"type": "function", **TOOL}]}
        one = await gpt.responses.create(parallel_tool_calls=False, **ask)
        none = await gpt.responses.create(tool_choice="none", **ask)
        assert [item.type for item in one.output + none.output] == ["function_call", "message"]
        tools = [{"name": "double", "input_schema": {}}]
        ask = {"model": "", "messages": QUESTION, "tools": tools, "max_tokens": 999}
        choice = {"type": "auto", "disable_parallel_tool_use": True}
        one = await claude.messages.create(tool_choice=choice, **ask)
        none = await claude.messages.create(tool_choice={"type": "none"}, **ask)
        assert [block.type for block in one.content + none.content] == ["tool_use", "text"]

    events = play(agent, *[call("double", a=1) * 2] * 4).episode.episode.events
    assert (events["tool_calls"], events["dropped_calls"]) == (2, 2)


def test_what_cannot_be_honoured_is_refused_by_name_in_the_apis_own_form(play):
    schema = {"type": "json_schema", "schema": {}, "name": "n"}
    image = {"type": "input_image", "image_url": "data:"}
    to_openai = {
        "/chat/completions": [
            {"response_format": {"type": "json_object"}},
            {"tool_choice": "required"},
            {"logit_bias": {"1": 5}},
            {"structured_outputs": {"regex": "a"}},
            {"functions": [TOOL]},
            {"top_p": 2},
        ],
        "/responses": [
            {"text": {"format": schema}},
            {"tools": [{"type": "web_search"}]},
            {"tool_choice": "required"},
            {"background": True},
            {"previous_response_id": "resp_0"},
            {"input": [{"type": "computer_call"}]},
        ],
        "/completions": [{"echo": True}, {"best_of": 2}, {"prompt": ["a", "b"]}, {"suffix": "a"}],
    }
    prompts = {"/responses": {"input": "Go."}, "/completions": {"prompt": "Go."}}
    to_anthropic = [
        {"tool_choice": {"type": "any"}},
        {"tools": [{"type": "bash_20250124", "name": "bash"}]},
        {"output_config": {"format": schema}},
    ]

    async def agent(gpt, claude):
        for path, cases in to_openai.items():
            for case in cases:
                body = prompts.get(path, {"messages": QUESTION}) | case
                async with refused(400, None) as caught:
                    await gpt.post(path, body=body, cast_to=object)
                assert caught.value.type == "invalid_request_error"
                assert caught.value.param.split(".")[0] in case
        ask = {"model": "", "max_tokens": 9, "messages": QUESTION}
        for case in to_anthropic:
            async with refused(400, next(iter(case))) as caught:
                await claude.messages.create(**ask | case)
            assert caught.value.body["type"] == "error"
            assert caught.value.body["error"]["type"] == "invalid_request_error"
        async with refused(400, "cannot go on with an assistant's message"):
            prefilled = [*QUESTION, {"role": "assistant", "content": "{"}]
            await claude.messages.create(**ask | {"messages": prefilled})
        async with refused(400, "load_vision_tower"):
            await gpt.responses.create(model="", input=[{"role": "user", "content": [image]}])
        url = str(gpt.base_url).replace("/v1/", "/inference/v1/generate")
        for match, body in {
            "ids that the model lacks": {"token_ids": [10**6]},
            "stop_token_ids": {"token_ids": [1], "sampling_params": {"stop_token_ids": [-1]}},
            "min_tokens": {"token_ids": [1], "sampling_params": {"min_tokens": 4}},
            "content_parts": {"token_ids": [1], "content_parts": [{"type": "image_url"}]},
        }.items():
            async with refused(400, match):
                await gpt.post(url, body=body, cast_to=object)
        unstored = await gpt.responses.create(model="", input="Go.", store=False)
        async with refused(400, "has stored no response"):
            await gpt.responses.create(model="", input="On.", previous_response_id=unstored.id)
        async with refused(404, "thread_not_found"):
            thread = {"type": "continue", "previous_message_id": "msg_0"}
            await claude.beta.messages.create(**ask, thread=thread)
        async with refused(404, "serves only"):
            await gpt.embeddings.create(model="", input="Go.")

    assert len(play(agent).contexts[0]) == 1


def test_a_key_is_taken_from_either_header(play):
    async def agent(gpt, claude):
        body = {"messages": QUESTION}
        url = f"{gpt.base_url}messages"
        async with httpx2.AsyncClient() as http:
            good = await http.post(url, json=body, headers={"X-Api-Key": gpt.api_key})
            bad = await http.post(url, json=body, headers={"X-Api-Key": "sk-wrong"})
            without = await http.post(url, json=body)
        assert [each.status_code for each in (good, bad, without)] == [200, 401, 401]
        assert bad.json()["error"]["type"] == "authentication_error"
        for client in gpt, claude:
            assert [model.id async for model in client.models.list()] == ["policy"]

    play(agent)


def test_an_agent_at_a_limit_is_scored_whatever_its_sdk_raises(tmp_path):
    calling = [call("double", a=1)] * 9
    rows = rows_for(AGENTS, "qwen3")
    with stage(
        tmp_path, SOLVE, f"{ROLLOUT}.multi_turn.max_assistant_turns=2", family="qwen3"
    ) as found:
        episodes = found.play(rows, [calling] * len(rows))
    assert {(each.finish_reason, each.num_turns) for each in episodes} == {("length", 4)}

    rows += rows_for(["on_the_agents_sdk"], "qwen3", use_responses=False)
    with stage(tmp_path, SOLVE, family="qwen3") as found:
        cut_off = found.play(rows, [["<think>" + "so " * 400]] * len(rows))
        (looping,) = found.play(rows[-1:], [calling])
    assert [each.episode.failure for each in cut_off if each.failed] == []
    assert {(each.finish_reason, each.trained_length) for each in cut_off} == {("length", 900)}
    assert (looping.failed, looping.finish_reason, looping.num_turns) == (False, "length", 8)


@pytest.mark.parametrize("number", range(3))
def test_the_manuals_agents_run(number, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/endpoints.md").read_text(), re.DOTALL)
    (path := tmp_path / f"from_the_manual_{number}.py").write_text(blocks[number])
    with stage(tmp_path, f"{FUNCTION}={path}:solve", family="qwen2_5") as found:
        (episode,) = found.play([tiny.row("Go.", "42")], [[call("multiply", a=6, b=7)]])
    assert not episode.failed, episode.episode.failure
    assert ("42" in replies(found, episode)) == ("multiply" in blocks[number])


def test_the_agents_sdk_makes_no_traces_unless_the_user_asks(play, monkeypatch):
    from agents.tracing.provider import DefaultTraceProvider

    async def agent(gpt, _):
        await gpt.responses.create(model="", input="Go.")

    monkeypatch.setattr(os, "environ", os.environ.copy())
    os.environ.pop("OPENAI_AGENTS_DISABLE_TRACING", None)
    assert not DefaultTraceProvider().is_disabled()  # These providers have no exporter.
    play(agent)
    assert DefaultTraceProvider().is_disabled()
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "0"
    play(agent)
    assert not DefaultTraceProvider().is_disabled()


def test_clients_share_their_certificates_only_during_a_run_and_only_by_default(play):
    def context(**options):
        return httpx2.AsyncHTTPTransport(**options)._pool._ssl_context

    async def agent(gpt, claude):
        await gpt.responses.create(model="", input="Go.")
        shared = [client._client._transport._pool._ssl_context for client in (gpt, claude)]
        assert shared[0] is shared[1] is context()
        assert context().verify_mode == ssl.CERT_REQUIRED and context().check_hostname
        assert context(verify=False) is not context()

    play(agent)
    assert context() is not context()


def test_every_field_of_the_sdks_requests_has_been_given_a_meaning():
    from anthropic.types import message_create_params
    from openai.types import completion_create_params
    from openai.types.chat import completion_create_params as chat_params
    from openai.types.responses import response_create_params

    sorted_out = fields.SAMPLING | fields.REFUSED.keys() | fields.REASONING | fields.HARMLESS
    noticed = {  # None of these constrains a turn, so each gets only a notice.
        *("access_programs", "background_options", "context_management", "diagnostics", "image"),
        *("max_tool_calls", "moderation", "storage_routing", "top_logprobs", "truncation"),
        *("user_profile_id", "verbosity", "workspace_id"),
    }
    for theirs, ours in (
        (chat_params.CompletionCreateParamsBase, chat_completions.ChatBody),
        (completion_create_params.CompletionCreateParamsBase, completions.TextBody),
        (response_create_params.ResponseCreateParamsBase, responses.ResponsesBody),
        (message_create_params.MessageCreateParamsBase, messages.MessagesBody),
    ):
        assert theirs.__annotations__.keys() - ours.model_fields.keys() - sorted_out <= noticed


@pytest.mark.parametrize("api", APIS)
def test_the_benchmarks_agent_plays_its_plan_in_one_sequence(api, tmp_path):
    row = tiny.row("Go.", number=0, episodes=[(3, [0, 0])])
    function = f"{FUNCTION}=hybrid3d.commands.bench.api_agents.{api}"
    with stage(tmp_path, function, family="qwen2_5") as found:
        (episode,) = found.play([row], [[]])
    assert (episode.trained_length, episode.num_turns, episode.episode.segments) == (9, 6, [])


IDS = st.lists(st.integers(0, 1), max_size=3)


@given(st.lists(st.tuples(st.integers(0, 9), IDS, IDS.filter(bool)), min_size=1, max_size=8))
def test_any_tree_of_turns_trains_each_sampled_token_once_after_its_own_context(steps):
    turns = []
    for parent, between, sampled in steps:
        start = turns[parent].all_ids.tolist() if parent < len(turns) else [0]
        ids = np.array(sampled)
        tokens = Tokens(ids, ids >= 0, 0.0 * ids, 0 * ids)
        turns.append(Turn(np.array(start + between), SamplingParams(9, 0), tokens))
    wanted = [
        turn.all_ids[: len(turn.prompt_ids) + place + 1].tolist()
        for turn in turns
        for place in range(turn.length)
    ]
    found = [
        output.prompt_ids + output.response_ids[: place + 1]
        for output in outputs_of(turns)
        for place in np.flatnonzero(output.response_mask)
    ]
    assert sorted(found) == sorted(wanted)


GLOBAL = {}


async def share_the_key(row, base_url, api_key):
    GLOBAL["key"] = api_key
    GLOBAL["episodes"] += 1
    while GLOBAL["episodes"] < 4:
        await asyncio.sleep(0.01)
    try:
        async with openai.AsyncOpenAI(base_url=base_url, api_key=GLOBAL["key"]) as client:
            await client.chat.completions.create(model="policy", messages=row["prompt"])
    finally:
        GLOBAL["episodes"] += 1
    while GLOBAL["episodes"] < 8:
        await asyncio.sleep(0.01)
    return 1


def test_an_agent_that_keeps_its_key_in_a_global_ends_the_run(tmp_path):
    GLOBAL["episodes"] = 0
    with stage(tmp_path, f"{FUNCTION}={__name__}.share_the_key") as found:
        episodes = found.play([tiny.row(f"Say {n}.") for n in range(4)], [[]] * 4)
    fatal = [each.episode.failure for each in episodes if each.episode.fatal]
    assert len(fatal) == 3 and "not to a global" in fatal[0]


async def raise_no_exception(row, base_url, api_key):
    raise KeyboardInterrupt("from the agent")


def test_an_agent_that_raises_a_base_exception_fails_only_its_episode(tmp_path):
    with stage(tmp_path, f"{FUNCTION}={__name__}.raise_no_exception") as found:
        (episode,) = found.play([tiny.row("Go.")], [[]])
    assert "from the agent" in episode.episode.failure and not episode.episode.fatal
