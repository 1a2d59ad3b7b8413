"""OpenAI's Responses API. A response is stored until its episode ends."""

import time
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field
from starlette.responses import Response

from hybrid3d.agents.endpoints import openai_forms as forms
from hybrid3d.agents.endpoints.api import (
    Caller,
    Json,
    Refusal,
    Route,
    events_reply,
    function_tool,
    json_reply,
    read_chat,
)
from hybrid3d.agents.endpoints.fields import Body, note_no_effect, unsupported
from hybrid3d.agents.endpoints.response_items import chat_messages, events_of, output_items
from hybrid3d.agents.request import Answer, ChatRequest
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import REASONING, calls_of

LOG_PROBS = "message.output_text.logprobs"  # as an entry of `include`


class Tool(BaseModel):
    type: Literal["function"]  # The other types run on OpenAI's servers, or need a grammar.
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ResponsesBody(Body):
    input: str | list[Json] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: Json | None = None
    include: list[str] | None = None
    store: bool | None = None
    metadata: Json | None = None


class History(NamedTuple):
    """The answer that a request names, if any, and its items followed by the request's own."""

    answer: Answer | None
    items: list[Json]


async def create(raw: bytes, caller: Caller) -> Response:
    body = ResponsesBody.model_validate_json(raw)
    history = await _history(body, caller)
    answer = await caller.recorder.answer(await _request(body, history, caller))
    response = _response(body, answer, caller.recorder.chat)
    if body.store is not False:
        # As on OpenAI's servers, the instructions and the tools are not carried over.
        caller.store("response", response["id"], answer, history.items + response["output"])
        for item in response["output"]:
            caller.store("item", item["id"], answer, item)
    return events_reply(events_of(response)) if body.stream else json_reply(response)


async def count_tokens(raw: bytes, caller: Caller) -> Response:
    body = ResponsesBody.model_validate_json(raw)
    request = await _request(body, await _history(body, caller), caller)
    count = caller.recorder.count_tokens(request)
    return json_reply({"object": "response.input_tokens", "input_tokens": count})


async def _history(body: ResponsesBody, caller: Caller) -> History:
    if isinstance(body.input, str):
        new = [{"role": "user", "content": body.input}]
    else:
        new = [_looked_up(item, caller) for item in body.input]
    for field in "content", "output":  # What is stored then has no copies of the images.
        new = await caller.recorder.reader.messages("input", new, field=field)
    if not body.previous_response_id:
        return History(None, new)
    previous = caller.recall("response", body.previous_response_id)
    if not previous:
        message = f"this episode has stored no response {body.previous_response_id!r:.200}"
        raise Refusal(message, "previous_response_id", "previous_response_not_found")
    answer, items = previous
    return History(answer, items + new)


def _looked_up(item: Json, caller: Caller) -> Json:
    """Return the item that a reference stands for, and any other item as it is."""
    if item.get("type") != "item_reference" and item.keys() != {"id"}:
        return item
    found = caller.recall("item", item["id"])
    if not found:
        raise Refusal(f"this episode has stored no item {item['id']!r:.200}", "input", status=404)
    _, stored = found
    return stored


async def _request(body: ResponsesBody, history: History, caller: Caller) -> ChatRequest:
    text = body.text or {}
    if text.get("format") not in (None, {"type": "text"}):
        raise unsupported("text.format", text["format"])
    if text.get("verbosity"):
        note_no_effect("text.verbosity")
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    tools = [function_tool(t.name, t.description, t.parameters) for t in body.tools or []]
    return ChatRequest(
        await read_chat(system + chat_messages(history.items), caller),
        tools or None,
        body.sampling(max_tokens=body.max_output_tokens),
        may_call=body.tool_choice != "none",
        may_call_several=body.parallel_tool_calls is not False,
        follows=history.answer,
    )


def _response(body: ResponsesBody, answer: Answer, chat: ChatFormat) -> Json:
    turn = answer.turn
    cut_off = turn.finish_reason == "length" and not calls_of(answer.message)
    status = "incomplete" if cut_off else "completed"
    log_probs = forms.log_probs(answer, chat, False) if LOG_PROBS in (body.include or []) else []
    return {
        "id": f"resp_{answer.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "output": output_items(answer, status, log_probs),
        "usage": _usage(answer, chat),
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "tools": [tool.model_dump() for tool in body.tools or []],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "max_output_tokens": body.max_output_tokens,
        "temperature": turn.sampling.temperature,
        "top_p": turn.sampling.top_p,
        "metadata": body.metadata,
    }


def _usage(answer: Answer, chat: ChatFormat) -> Json:
    turn = answer.turn
    thought = answer.message.get(REASONING)
    reasoning_tokens = min(len(chat.encode([thought])[0]), turn.length) if thought else 0
    return {
        "input_tokens": len(turn.prompt_ids),
        "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": turn.length,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": len(turn.prompt_ids) + turn.length,
    }


ROUTES = {
    "/v1/responses": Route(create, forms.error),
    "/v1/responses/input_tokens": Route(count_tokens, forms.error),
}
