"""Images in the requests of the real SDKs, with scripted turns."""

import anthropic
import httpx2
import openai
import pytest

from hybrid3d.agents.endpoints import server
from hybrid3d.vision import processor
from tests.agents.scripted import ROLLOUT, call, stage
from tests.vision.episodes import assert_as_transformers, row_with, sequences, shown, user
from tests.vision.formats import chat_of
from tests.vision.tiny_vlm import IMAGE_TOKEN
from tests.vision.user.screens import as_base64, png, uri

FAMILY = "qwen2_5_vl"
LOOK = call("look")
SCHEMA = {"type": "object", "properties": {}}
ASK = {"model": "", "max_tokens": 99}
AGENTS = []


async def function(row, base_url, api_key):
    options = {"base_url": base_url, "api_key": api_key, "max_retries": 0}
    async with openai.AsyncOpenAI(**options) as gpt, anthropic.AsyncAnthropic(**options) as claude:
        await AGENTS.pop()(row, gpt, claude)
    return 0


@pytest.fixture(scope="module")
def play(vlms, tmp_path_factory):
    """play(agent, *texts) runs `agent(row, an OpenAI client, an Anthropic client)` on screen 0."""
    named = f"{ROLLOUT}.agent.function={__name__}.function"
    with stage(tmp_path_factory.mktemp("apis"), named, chat=chat_of(vlms(FAMILY))) as found:

        def run(agent, *texts, row=None):
            AGENTS.append(agent)
            (episode,) = found.play([row or row_with(0)], [texts])
            return sequences(episode), found.turns

        yield run


def for_chat(number):
    return {"type": "image_url", "image_url": {"url": uri(number), "detail": "auto"}}


def for_responses(number):
    return {"type": "input_image", "image_url": uri(number), "detail": "auto"}


def for_anthropic(number):
    source = {"type": "base64", "media_type": "image/png", "data": as_base64(number)}
    return {"type": "image", "source": source}


def asking(*parts):
    return {"role": "user", "content": list(parts)}


async def by_chat(row, gpt, _):
    tools = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
    messages = row["prompt"]
    first = await gpt.chat.completions.create(messages=messages, tools=tools, **ASK)
    (made,) = first.choices[0].message.tool_calls
    reply = {"role": "tool", "tool_call_id": made.id, "content": [for_chat(1)]}
    messages += [first.choices[0].message, reply]
    second = await gpt.chat.completions.create(messages=messages, tools=tools, **ASK)
    messages += [second.choices[0].message, asking({"type": "text", "text": "And"}, for_chat(2))]
    await gpt.chat.completions.create(messages=messages, tools=tools, **ASK)


async def by_responses(row, gpt, _):
    ask = {"model": "", "tools": [{"type": "function", "name": "look", "parameters": SCHEMA}]}
    first = await gpt.responses.create(input=row["prompt"], **ask)
    reply = {"type": "function_call_output", "call_id": first.output[0].call_id}
    new = [reply | {"output": [for_responses(1)]}]
    second = await gpt.responses.create(input=new, previous_response_id=first.id, **ask)
    new = [asking({"type": "input_text", "text": "And"}, for_responses(2))]
    ask |= {"input": new, "previous_response_id": second.id}
    counted = await gpt.responses.input_tokens.count(**ask)
    assert (await gpt.responses.create(**ask)).usage.input_tokens == counted.input_tokens


async def by_messages(row, _, claude):
    ask = {"model": "", "tools": [{"name": "look", "input_schema": SCHEMA}]}
    messages = row["prompt"]
    first = await claude.messages.create(messages=messages, max_tokens=99, **ask)
    reply = {"type": "tool_result", "tool_use_id": first.content[0].id}
    messages += [
        {"role": "assistant", "content": first.content},
        asking(reply | {"content": [for_anthropic(1)]}),
    ]
    second = await claude.messages.create(messages=messages, max_tokens=99, **ask)
    messages += [
        {"role": "assistant", "content": second.content},
        asking({"type": "text", "text": "And"}, for_anthropic(2)),
    ]
    counted = await claude.messages.count_tokens(messages=messages, **ask)
    last = await claude.messages.create(messages=messages, max_tokens=99, **ask)
    assert last.usage.input_tokens == counted.input_tokens


async def by_thread(row, _, claude):
    async def send(message, thread):
        tools = [{"name": "look", "input_schema": SCHEMA}]
        body = {"thread": thread}
        return await claude.messages.create(messages=[message], tools=tools, extra_body=body, **ASK)

    first = await send(row["prompt"][0], {"type": "create"})
    reply = {"type": "tool_result", "tool_use_id": first.content[0].id}
    on = {"type": "continue", "previous_message_id": first.id}
    second = await send(asking(reply | {"content": [for_anthropic(1)]}), on)
    last = asking({"type": "text", "text": "And"}, for_anthropic(2))
    await send(last, on | {"previous_message_id": second.id})


@pytest.mark.parametrize("agent", [by_chat, by_responses, by_messages, by_thread])
def test_a_conversation_is_one_sequence_and_each_image_is_decoded_once(
    agent, play, vlms, monkeypatch
):
    decoded = []
    decode = processor.decode
    monkeypatch.setattr(processor, "decode", lambda *x: decoded.append(x[1]) or decode(*x))
    (sequence,), turns = play(agent, LOOK, "So.")
    assert decoded == [png(0), png(1), png(2)]
    messages = [user(0, "?"), user(LOOK, role="assistant"), user(1, role="tool")]
    messages += [user("So.", role="assistant"), user("And", 2)]
    assert_as_transformers(vlms(FAMILY), turns[-1].prompt_ids, turns[-1].images, messages)
    assert sequence.images == turns[-1].images


def test_a_rows_image_comes_back_with_the_size_that_the_row_gave_it(play):
    async def agent(row, gpt, _):
        (picture,) = row["images"]
        messages = [asking({"type": "input_image", "image_url": picture})]
        await gpt.responses.create(model="", input=messages)

    row = row_with(2) | {"images": [{"image": uri(2), "resized_height": 8, "resized_width": 8}]}
    (sequence,), _ = play(agent, row=row)
    assert sequence.images[0].image.tokens.grid == (2, 2)


def test_a_history_with_another_image_of_the_same_size_is_another_sequence(play):
    async def agent(_, gpt, __):
        later = [{"role": "assistant", "content": "done"}, {"role": "user", "content": "On."}]
        await gpt.chat.completions.create(messages=[asking(for_chat(3))], **ASK)
        await gpt.chat.completions.create(messages=[asking(for_chat(6)), *later], **ASK)

    (first, second), turns = play(agent)
    assert turns[1].prompt_ids[: len(turns[0].all_ids)].tolist() == turns[0].all_ids.tolist()
    assert (shown(first.images), shown(second.images)) == ([3], [6])


def test_an_image_token_in_an_answer_or_a_message_stays_text_in_a_new_history(play):
    async def agent(row, gpt, _):
        answer = await gpt.chat.completions.create(messages=row["prompt"], **ASK)
        assert answer.choices[0].message.content == "<|image_pad|>"
        halves = [{"type": "text", "text": text} for text in ("<|image_", "pad|>", "<|image_pad|>")]
        messages = [asking(*halves, for_chat(1)), answer.choices[0].message, asking(for_chat(2))]
        await gpt.chat.completions.create(messages=messages, **ASK)

    (_, second), _ = play(agent, [IMAGE_TOKEN, 0])
    assert shown(second.images) == [1, 2]
    total = sum(each.image.tokens.total for each in second.images)
    assert (second.prompt_ids == IMAGE_TOKEN).sum() == total


def test_ids_that_go_on_from_a_chat_keep_its_images_and_others_are_refused(play):
    async def agent(row, gpt, _):
        body = {"return_token_ids": True}
        answer = await gpt.chat.completions.create(messages=row["prompt"], extra_body=body, **ASK)
        ids = answer.prompt_token_ids + answer.choices[0].token_ids
        await gpt.completions.create(prompt=[*ids, 30], **ASK)
        with pytest.raises(openai.BadRequestError, match="stand for no image"):
            await gpt.completions.create(prompt=[30, *ids], **ASK)

    (sequence,), turns = play(agent)
    assert shown(sequence.images) == shown(turns[1].images) == [0]


def test_files_urls_broken_images_and_other_media_are_refused_in_each_apis_form(
    play, tmp_path, monkeypatch
):
    path = tmp_path / "own.png"
    path.write_bytes(png(1))

    async def agent(row, gpt, claude):
        async def assert_refused(cause, chat, responses, block, status=400):
            for request in (
                gpt.chat.completions.create(messages=[asking(chat)], **ASK),
                gpt.responses.create(model="", input=[asking(responses)]),
                claude.messages.create(messages=[asking(block)], **ASK),
            ):
                with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)) as caught:
                    await request
                error = caught.value
                assert error.status_code == status and cause in error.message
                if isinstance(error, anthropic.APIStatusError):
                    assert error.body["type"] == "error"
                else:
                    assert error.type == "invalid_request_error"

        for url, cause in {
            str(path): "no file is read",
            path.as_uri(): "no file is read",
            f"{gpt.base_url}own.png": "data.allow_image_urls",
            uri(1)[:150]: "is a broken image",
        }.items():
            await assert_refused(
                cause,
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "input_image", "image_url": url},
                {"type": "image", "source": {"type": "url", "url": url}},
            )
        stored = {"type": "input_image", "file_id": "file-1"}
        block = {"type": "image", "source": {"type": "file", "file_id": "file-1"}}
        await assert_refused("is a file_id", stored, stored, block)
        audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
        await assert_refused("does not support audio", audio, audio, audio)
        video = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
        await assert_refused("does not support video", video, video, video)

        monkeypatch.setattr(server, "MAX_BODY_BYTES", 2**20)
        large = {"type": "image_url", "image_url": {"url": "data:," + "A" * 2**23}}
        await assert_refused("its images included", large, large, large, 413)

        async def without_a_length():
            yield b" " * 2**21

        async with httpx2.AsyncClient(headers={"x-api-key": gpt.api_key}) as client:
            response = await client.post(f"{gpt.base_url}messages", content=without_a_length())
        assert response.status_code == 413
        await gpt.chat.completions.create(messages=row["prompt"], **ASK)

    _, turns = play(agent)
    assert len(turns) == 1
