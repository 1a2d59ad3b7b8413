"""Chat messages in one standard form, whichever of the usual spellings they came in.

That form is transformers': reasoning is in `reasoning_content`, and calls are in `tool_calls`, with
their arguments as objects. An image is the part `{"type": "image", "image": Image}`.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.vision.image import Image

Message = dict[str, Any]
Call = dict[str, Any]  # {"id": ..., "type": "function", "function": {"name", "arguments"}}
Tools = Sequence[dict[str, Any]] | None  # the JSON schema of each

REASONING = "reasoning_content"
REASONING_FIELDS = REASONING, "thinking", "reasoning", "thought"
CALL_FIELDS = "tool_calls", "function_call", "tool_call"
PART_FIELDS = *REASONING_FIELDS, *CALL_FIELDS
ARGUMENT_FIELDS = "arguments", "parameters", "args", "kwargs", "input"
REPLY_ROLES = "function", "ipython"  # OpenAI's older name for `tool`, and Llama's


class ParsedArguments(dict[str, Any]):
    """Arguments that came as JSON `text`, which a template that wants text is given unchanged."""

    text: str


def texts(message: Message) -> list[str]:
    """List the text of each of a message's parts, but for its images. A string is one part."""
    content = message.get("content") or []
    if isinstance(content, str):
        return [content]
    return [part["text"] for part in content if not is_image(part)]


def is_image(part: dict[str, Any]) -> bool:
    return part.get("type") == "image"


def image_part(image: Image) -> dict[str, Any]:
    return {"type": "image", "image": image}


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def parts_of(message: Message) -> list[dict[str, Any]]:
    return message["content"] if has_parts(message) else list(map(text_part, texts(message)))


def joined(parts: Sequence[dict[str, Any]], separator: str) -> str | list[dict[str, Any]]:
    """Return a content with the separator between its parts. It is a string if all are text."""
    merged = [text_part("")]
    for index, part in enumerate(parts):
        merged[-1]["text"] += separator if index else ""
        if is_image(part):
            merged += [part, text_part("")]
        else:
            merged[-1]["text"] += part["text"]
    if len(merged) == 1:
        return merged[0]["text"]
    return [part for part in merged if is_image(part) or part["text"]]


def images_in(messages: Sequence[Message]) -> list[Image]:
    """List the images of these messages, in their order."""
    parts = (part for message in filter(has_parts, messages) for part in message["content"])
    return [part["image"] for part in parts if is_image(part)]


def has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list)


def join_parts(message: Message) -> Message:
    """Join a message's parts by newlines, as vLLM's server does, unless it has an image."""
    if not has_parts(message) or images_in([message]):
        return message
    return message | {"content": "\n".join(texts(message))}


def calls_of(message: Message) -> list[Call]:
    return message.get("tool_calls") or []


def without_empty_parts(message: Message) -> Message:
    """Leave out empty reasoning and calls, since templates ask whether those fields are there."""
    return {name: value for name, value in message.items() if value or name not in PART_FIELDS}


def make_call(name: str, arguments: Any, call_id: str | None = None) -> Call:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id, **call} if call_id else call


def opening_length(messages: Sequence[Message]) -> int:
    """Count the messages before the first answer to a user's, or else before the first answer."""
    asked = False
    for index, message in enumerate(messages):
        if asked and message["role"] == "assistant":
            return index
        asked |= message["role"] == "user"
    roles = [message["role"] for message in messages]
    return roles.index("assistant") if "assistant" in roles and not asked else len(messages)


def standard_messages(where: str, messages: Sequence[Message]) -> list[Message]:
    """Return the messages in the standard form, or raise if one of them contradicts itself."""
    numbered = enumerate(messages, 1)
    return [_standard(f"{where}: message {number}", message) for number, message in numbered]


def _standard(where: str, message: Message) -> Message:
    if message["role"] in REPLY_ROLES:
        message = message | {"role": "tool"}
    if message.keys() <= {"role", "content"}:
        return message
    moved = [name for name in PART_FIELDS if message.get(name)]
    standard = {name: value for name, value in message.items() if name not in moved}
    thoughts = {name: message[name] for name in REASONING_FIELDS if message.get(name)}
    if thoughts:
        standard[REASONING] = _only(where, thoughts)
        if not isinstance(standard[REASONING], str):
            raise InputError(f"{where}: {next(iter(thoughts))} must be text")
    calls = {name: _calls(f"{where}: {name}", message.get(name)) for name in CALL_FIELDS}
    if calls := {name: found for name, found in calls.items() if found}:
        standard["tool_calls"] = _only(where, calls)
    if standard.get("refusal") and not standard.get("content"):  # OpenAI's API has it apart.
        standard["content"] = standard.pop("refusal")
    return standard


def _only(where: str, given: dict[str, Any]) -> Any:
    """Return the value that all of these fields have."""
    first, *others = given.values()
    if any(other != first for other in others):
        raise InputError(f"{where}: {' and '.join(given)} differ; keep one of them")
    return first


def _calls(where: str, given: Any) -> list[Call]:
    if isinstance(given, str):
        given = _parsed(given)
    if not given:
        return []
    return [_call(where, each) for each in (given if isinstance(given, list) else [given])]


def _call(where: str, given: Any) -> Call:
    if isinstance(given, str):
        given = _parsed(given)
    nested = isinstance(given, dict) and isinstance(given.get("function"), dict)
    fields = dict(given["function"] if nested else given) if isinstance(given, dict) else {}
    if not (isinstance(name := fields.pop("name", None), str) and name):
        raise InputError(f"{where} must hold calls that have a name; it has {given!r:.200}")
    outer = (
        dict(given) if nested else {key: fields.pop(key) for key in ("id", "type") if key in fields}
    )
    function: dict[str, Any] = {"name": name}
    for holder in fields, outer:
        for key in holder.keys() & ARGUMENT_FIELDS:
            arguments = _arguments(holder.pop(key))
            if function.setdefault("arguments", arguments) != arguments:
                raise InputError(f"{where}: a call of {name!r:.200} has two sets of arguments")
    if "arguments" not in function and (stray := fields.keys() - {"index", "description"}):
        raise InputError(
            f"{where}: a call of {name!r:.200} has {min(stray)!r:.200} but no arguments; put its "
            "values under that name"
        )
    return outer | {"function": function | fields}


def _arguments(given: Any) -> Any:
    """Return a call's arguments as an object, or as they are if they hold none."""
    if given is None or (isinstance(given, str) and not given.strip()):
        return {}
    if not isinstance(given, str):
        return given
    parsed = _parsed(given)
    if isinstance(parsed, str) and parsed != given:  # They were made into JSON twice.
        return _arguments(parsed)
    if not isinstance(parsed, dict):
        return given
    arguments = ParsedArguments(parsed)
    arguments.text = given
    return arguments


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
