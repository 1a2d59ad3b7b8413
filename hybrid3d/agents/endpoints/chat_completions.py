"""OpenAI's Chat Completions API, with vLLM's fields for token ids."""

import json
from typing import Literal

from pydantic import Field
from starlette.responses import Response

from hybrid3d.agents.endpoints import openai_forms as forms
from hybrid3d.agents.endpoints.api import Caller, Json, Route, json_reply, read_chat
from hybrid3d.agents.endpoints.fields import unsupported
from hybrid3d.agents.request import Answer, ChatRequest
from hybrid3d.chat.messages import Call, Message, calls_of


class ChatBody(forms.CompletionBody):
    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: bool | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None


async def create(raw: bytes, caller: Caller) -> Response:
    body = ChatBody.model_validate_json(raw)
    answer = await caller.recorder.answer(await _request(body, caller))
    message = _message(answer)
    reason = "tool_calls" if calls_of(message) else answer.turn.finish_reason
    choice: Json = {"index": 0, "logprobs": None}
    prompt: Json = {}
    if body.logprobs:
        entries = forms.log_probs(answer, caller.recorder.chat, body.return_tokens_as_token_ids)
        choice["logprobs"] = {"content": entries}
    if body.return_token_ids:
        choice["token_ids"] = answer.turn.tokens.ids.tolist()
        prompt["prompt_token_ids"] = answer.turn.prompt_ids.tolist()

    name = f"chatcmpl-{answer.id}"
    if not body.stream:
        choice |= {"message": message, "finish_reason": reason}
        whole = {"choices": [choice], "usage": forms.usage(answer)}
        return json_reply(forms.envelope(name, "chat.completion", body) | whole | prompt)
    # OpenAI's client counts the log-probs of a stream's first chunk twice, so that one has none.
    opening = {"index": 0, "delta": {"role": "assistant"}, "finish_reason": None}
    choice |= {"delta": _delta(message), "finish_reason": None}
    closing = {"index": 0, "delta": {}, "finish_reason": reason}
    chunks = [{"choices": [opening]} | prompt, {"choices": [choice]}, {"choices": [closing]}]
    return forms.streamed(body, answer, forms.envelope(name, "chat.completion.chunk", body), chunks)


async def _request(body: ChatBody, caller: Caller) -> ChatRequest:
    for tool in body.tools or []:
        if tool.get("type", "function") != "function":
            raise unsupported("tools", tool["type"])
    return ChatRequest(
        await read_chat(body.messages, caller),
        body.tools or None,
        body.sampling(max_tokens=body.max_completion_tokens),
        may_call=body.tool_choice != "none",
        may_call_several=body.parallel_tool_calls is not False,
    )


def _message(answer: Answer) -> Message:
    message = answer.message
    if calls := calls_of(message):
        calls = list(map(_with_arguments_as_text, calls))
        return message | {"content": message["content"] or None, "tool_calls": calls}
    return message


def _with_arguments_as_text(call: Call) -> Call:
    arguments = json.dumps(call["function"]["arguments"])
    return call | {"function": call["function"] | {"arguments": arguments}}


def _delta(message: Message) -> Json:
    delta = {name: value for name, value in message.items() if name != "role"}
    if calls := calls_of(message):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    return delta


ROUTES = {"/v1/chat/completions": Route(create, forms.error)}
