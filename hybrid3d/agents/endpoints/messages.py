"""Anthropic's Messages API, and its counting of tokens."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel
from starlette.responses import Response

from hybrid3d.agents.endpoints.api import (
    AT_A_LIMIT,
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
from hybrid3d.agents.request import Answer, ChatRequest
from hybrid3d.chat.messages import REASONING, Message, calls_of, make_call

ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
SIGNATURE = "unsigned"  # Clients drop a thought without one. Nothing checks it.


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class Tool(BaseModel):
    type: Literal["custom"] | None = None  # The other types are Anthropic's own tools.
    name: str
    description: str | None = None
    input_schema: Json


class ToolChoice(BaseModel):
    type: Literal["auto", "none"] = "auto"
    disable_parallel_tool_use: bool | None = None


class Thread(BaseModel):
    """Asks the server to hold the history, as Anthropic's tool runner does by default."""

    type: Literal["create", "continue"]
    previous_message_id: str = ""


class MessagesBody(Body):
    messages: list[InputMessage]
    system: str | list[Json] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    stop_sequences: list[str] | None = None
    output_config: Json | None = None
    thread: Thread | None = None


async def create(raw: bytes, caller: Caller) -> Response:
    body = MessagesBody.model_validate_json(raw)
    request = await _request(body, caller)
    if request.messages[-1]["role"] == "assistant":
        raise Refusal("hybrid3d cannot go on with an assistant's message; end with a user's")
    answer = await caller.recorder.answer(request)
    message = _message(body, answer)
    if body.thread:
        history = [*request.messages, answer.message]
        caller.store("thread", message["id"], answer, (history, request.tools))
    return events_reply(_events(message)) if body.stream else json_reply(message)


async def count_tokens(raw: bytes, caller: Caller) -> Response:
    request = await _request(MessagesBody.model_validate_json(raw), caller)
    return json_reply({"input_tokens": caller.recorder.count_tokens(request)})


def error(refusal: Refusal) -> Json:
    message = str(refusal)
    if refusal.code == AT_A_LIMIT:  # Agents look for the words that Anthropic's servers use.
        message = f"prompt is too long: {message}"
    kind = ERROR_TYPES.get(refusal.status, "invalid_request_error")
    details = {"details": {"error_code": refusal.code}} if refusal.code else {}
    return {"type": "error", "error": {"type": kind, "message": message} | details}


async def _request(body: MessagesBody, caller: Caller) -> ChatRequest:
    output = body.output_config or {}
    if output.get("format"):
        raise unsupported("output_config.format", output["format"])
    if any(output.values()):
        note_no_effect("output_config")
    messages = [{"role": "system", "content": body.system}] if body.system else []
    for message in body.messages:
        messages += _chat_messages(message)
    tools = [function_tool(t.name, t.description, t.input_schema) for t in body.tools or []]
    earlier = None
    if body.thread and body.thread.type == "continue":
        earlier, (history, tools) = _thread_up_to(body.thread.previous_message_id, caller)
        messages = history + messages
    choice = body.tool_choice or ToolChoice()
    return ChatRequest(
        await read_chat(messages, caller),
        tools or None,
        body.sampling(stop=body.stop_sequences),
        may_call=choice.type != "none",
        may_call_several=not choice.disable_parallel_tool_use,
        follows=earlier,
    )


def _thread_up_to(name: str, caller: Caller) -> tuple[Answer, Any]:
    if found := caller.recall("thread", name):
        return found
    message = f"no thread of this episode has the message {name!r:.200}"
    raise Refusal(message, code="thread_not_found", status=404)


def _chat_messages(message: InputMessage) -> list[Message]:
    """Return a message in OpenAI's chat form, in which each tool's reply is a message."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    replies = []
    calls = []
    parts = []  # `read_chat` takes text, images and thinking, and refuses the rest.
    for block in message.content:
        match block.get("type"):
            case "tool_result":
                replies.append(_reply(block))
            case "tool_use":
                calls.append(make_call(block["name"], block["input"], block["id"]))
            case "redacted_thinking":
                continue
            case _:
                parts.append(block)
    if replies and not parts:
        return replies
    own = {"role": message.role, "content": parts}
    return [*replies, own | {"tool_calls": calls} if calls else own]


def _reply(block: Json) -> Message:
    content: Any = block.get("content") or ""
    for part in content if isinstance(content, list) else []:
        if not (isinstance(part, dict) and part.get("type") in ("text", "image")):
            raise Refusal(f"a tool_result may have only text and images; got {part!r:.200}")
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}


def _message(body: MessagesBody, answer: Answer) -> Json:
    turn = answer.turn
    reason = _stop_reason(answer)
    return {
        "id": f"msg_{answer.id}",
        "type": "message",
        "role": "assistant",
        "model": body.model,
        "content": list(_blocks(answer.message)),
        "stop_reason": reason,
        "stop_sequence": answer.stop_string if reason == "stop_sequence" else None,
        "usage": {
            "input_tokens": len(turn.prompt_ids) - answer.cached_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": turn.length,
        },
    }


def _stop_reason(answer: Answer) -> str:
    if calls_of(answer.message):
        return "tool_use"
    if answer.turn.finish_reason == "length":
        return "max_tokens"
    return "stop_sequence" if answer.stop_string else "end_turn"


def _blocks(message: Message) -> Iterator[Json]:
    if thought := message.get(REASONING):
        yield {"type": "thinking", "thinking": thought, "signature": SIGNATURE}
    calls = calls_of(message)
    if message["content"] or not calls:  # Agents read a last answer's text, even if it is empty.
        yield {"type": "text", "text": message["content"]}
    for call in calls:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        yield {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _events(message: Json) -> Iterator[Json]:
    """Yield the events of a finished message, with each block's text in one of them."""
    usage = message["usage"]
    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
    empty_usage = {"usage": usage | {"output_tokens": 0}}
    yield {"type": "message_start", "message": message | empty | empty_usage}
    for index, block in enumerate(message["content"]):
        opening, deltas = _in_pieces(block)
        yield {"type": "content_block_start", "index": index, "content_block": opening}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """Return a block without its contents, and the deltas that fill it."""
    if block["type"] == "text":
        return block | {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        return block | {"input": {}}, [delta]
    thought = {"type": "thinking_delta", "thinking": block["thinking"]}
    signature = {"type": "signature_delta", "signature": block["signature"]}
    return block | {"thinking": "", "signature": ""}, [thought, signature]


ROUTES = {
    "/v1/messages": Route(create, error),
    "/v1/messages/count_tokens": Route(count_tokens, error),
}
