"""Translates between chat messages and the Responses API's items, and streams those."""

import json
from collections.abc import Iterator
from itertools import groupby

from hybrid3d.agents.endpoints.api import Json, Refusal
from hybrid3d.agents.request import Answer
from hybrid3d.chat.messages import REASONING, Message, calls_of, make_call


def chat_messages(items: list[Json]) -> list[Message]:
    """Return items in OpenAI's chat form, in which a turn's items are one message."""
    messages = []
    for of_the_model, run in groupby(items, _is_the_models):
        if of_the_model:
            messages.append(_assistant_message(list(run)))
        else:
            messages += map(_other_message, run)
    return messages


def _is_the_models(item: Json) -> bool:
    return item.get("type") in ("reasoning", "function_call") or item.get("role") == "assistant"


def _assistant_message(items: list[Json]) -> Message:
    thoughts = []
    parts = []
    calls = []
    for item in items:
        if item.get("type") == "reasoning":
            thoughts += [part["text"] for part in item.get("content") or item.get("summary") or []]
        elif item.get("type") == "function_call":
            calls.append(make_call(item["name"], item["arguments"], item["call_id"]))
        elif isinstance(item["content"], list):
            parts += item["content"]
        else:
            parts.append(item["content"])
    thought = "\n".join(thoughts)
    return {"role": "assistant", REASONING: thought, "content": parts, "tool_calls": calls}


def _other_message(item: Json) -> Message:
    match item.get("type") or "message":
        case "message":
            return {"role": item["role"], "content": item["content"]}
        case "function_call_output":
            output = item["output"]
            for part in output if isinstance(output, list) else []:
                if not (isinstance(part, dict) and part.get("type") in ("input_text", "image")):
                    message = f"a tool's output may have only text and images; got {part!r:.200}"
                    raise Refusal(message, "input")
            return {"role": "tool", "tool_call_id": item["call_id"], "content": output or ""}
        case kind:
            raise Refusal(f"hybrid3d does not support items of the type {kind!r:.200}", "input")


def output_items(answer: Answer, status: str, log_probs: list[Json]) -> list[Json]:
    """Return an answer's reasoning, its text and each of its calls as items."""
    message = answer.message
    calls = calls_of(message)
    items: list[Json] = []
    if thought := message.get(REASONING):
        content = [{"type": "reasoning_text", "text": thought}]
        items.append(
            {"type": "reasoning", "id": f"rs_{answer.id}", "summary": [], "content": content}
        )
    if message["content"] or not calls:
        text = {"type": "output_text", "text": message["content"]}
        items.append(
            {
                "type": "message",
                "id": f"msg_{answer.id}",
                "role": "assistant",
                "status": status,
                "content": [text | {"annotations": [], "logprobs": log_probs}],
            }
        )
    for index, call in enumerate(calls):
        items.append(
            {
                "type": "function_call",
                "id": f"fc_{answer.id}_{index}",
                "call_id": call["id"],
                "name": call["function"]["name"],
                "arguments": json.dumps(call["function"]["arguments"]),
                "status": "completed",
            }
        )
    return items


def events_of(response: Json) -> list[Json]:
    """Return the events of a finished response, with each item's text in one delta."""
    unknown: Json = {"output": [], "usage": None, "incomplete_details": None}
    begun = response | unknown | {"status": "in_progress"}
    events: list[Json] = [
        {"type": "response.created", "response": begun},
        {"type": "response.in_progress", "response": begun},
    ]
    for index, item in enumerate(response["output"]):
        events += [event | {"output_index": index} for event in _item_events(item)]
    events.append({"type": f"response.{response['status']}", "response": response})
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def _item_events(item: Json) -> Iterator[Json]:
    is_call = item["type"] == "function_call"
    empty: Json = {"arguments": ""} if is_call else {"content": []}
    yield {"type": "response.output_item.added", "item": item | empty | {"status": "in_progress"}}
    for event in _call_events(item) if is_call else _text_events(item["content"][0]):
        yield event | {"item_id": item["id"]}
    yield {"type": "response.output_item.done", "item": item}


def _call_events(call: Json) -> list[Json]:
    kind = "response.function_call_arguments"
    return [
        {"type": f"{kind}.delta", "delta": call["arguments"]},
        {"type": f"{kind}.done", "arguments": call["arguments"], "name": call["name"]},
    ]


def _text_events(part: Json) -> list[Json]:
    kind = f"response.{part['type']}"
    log_probs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
    empty = part | {"text": ""} | dict.fromkeys(log_probs, ())
    events: list[Json] = [
        {"type": "response.content_part.added", "part": empty},
        {"type": f"{kind}.delta", "delta": part["text"]} | log_probs,
        {"type": f"{kind}.done", "text": part["text"]} | log_probs,
        {"type": "response.content_part.done", "part": part},
    ]
    return [event | {"content_index": 0} for event in events]
