"""Convert a row's prompt column to text-only chat messages."""

import json
import re
from contextlib import suppress
from copy import deepcopy
from typing import Any

from hybrid3d.errors import InputError

Message = dict[str, Any]

MEDIA = "images", "videos", "audios"
TEXT_TYPES = "text", "input_text", "output_text"
SPELLED_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


def read_messages(
    where: str, row: dict[str, Any], column: str, parquet: bool, key: str = "data.prompt_key"
) -> list[Message]:
    """Return the row's messages, with each content a string, a list of text parts or None."""
    messages = row.get(column)
    if isinstance(messages, str) and SPELLED_OUT.match(messages):
        raise InputError(
            f"{where}: column {column!r} is text that spells out messages; store the list itself"
        )
    if isinstance(messages, str) and messages:
        messages = [{"role": "user", "content": messages}]
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        columns = f"the row has {', '.join(map(str, row)):.200}"
        found = f"it is {messages!r:.200}" if column in row else columns
        raise InputError(
            f"{where}: column {column!r} ({key}) must be a list of "
            f"{{role, content}} messages of text; {found}"
        )
    for kind in MEDIA:
        if row.get(kind) or any(message.get(kind) for message in messages):
            raise InputError(f"{where}: hybrid3d does not support {kind}")
    return [_clean(where, message, parquet) for message in messages]


def join_parts(messages: list[Message]) -> list[Message]:
    """Return the messages with their text parts joined by newlines, as vLLM's server does."""
    return [
        message | {"content": "\n".join(texts(message))} if has_parts(message) else message
        for message in messages
    ]


def with_parsed_arguments(message: Message) -> Message:
    """Return a message with its calls' arguments as objects, where OpenAI's API has JSON text."""
    calls = deepcopy(message.get("tool_calls"))
    for call in calls if isinstance(calls, list) else []:
        with suppress(KeyError, TypeError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message | ({"tool_calls": calls} if calls else {})


def has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list)


def texts(message: Message) -> list[str]:
    """List the text of each of a message's parts. A string is one part."""
    content = message.get("content") or []
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and message.get("role")):
        return False
    content = message.get("content")
    return isinstance(content, str | list) or (content is None and bool(message.get("tool_calls")))


def _clean(where: str, message: Message, parquet: bool) -> Message:
    if (role := message["role"]) != str(role).strip().lower():
        raise InputError(f"{where}: the chat template would not know the role {role!r:.200}")
    # Parquet gives every struct the fields of all the others, as nulls, and templates ask whether
    # a field is there. A null content stays: that is how some templates know a tool call.
    message = {
        name: without_nulls(value) if parquet else value
        for name, value in message.items()
        if value is not None or name == "content"
    }
    if has_parts(message):
        message["content"] = [_text_part(where, part) for part in message["content"]] or ""
    return message


def without_nulls(value: Any) -> Any:
    """Remove the null fields that parquet has added to the structs in a value."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _text_part(where: str, part: Any) -> dict[str, str]:
    match part:
        case str(text):
            return {"type": "text", "text": text}
        case {"text": str(text), **rest} if not rest or rest.get("type") in TEXT_TYPES:
            return {"type": "text", "text": text}
    raise InputError(f"{where}: hybrid3d supports only text parts in a message; got {part!r:.200}")
