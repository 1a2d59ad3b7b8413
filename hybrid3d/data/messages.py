"""Convert a row's prompt column to chat messages of text and images."""

import json
import re
from collections.abc import Callable
from typing import Any

from hybrid3d.chat.messages import (
    PART_FIELDS,
    REASONING,
    REPLY_ROLES,
    Message,
    has_parts,
    text_part,
)
from hybrid3d.errors import InputError
from hybrid3d.vision.image import Image
from hybrid3d.vision.sources import IMAGE_TYPES, is_image_part

REFUSED_FIELDS = "videos", "audios"  # of a row or of a message
REFUSED_TYPES = {  # of a part
    **dict.fromkeys(["video", "video_url", "input_video"], "video"),
    **dict.fromkeys(["audio", "audio_url", "input_audio"], "audio"),
}
TEXT_TYPES = "text", "input_text", "output_text"
PART_TYPES = *TEXT_TYPES, *IMAGE_TYPES, *REFUSED_TYPES
REASONING_TYPES = "thinking", "reasoning", "reasoning_text"
# An assistant's message that has one of these needs no content.
IN_PLACE_OF_CONTENT = *PART_FIELDS, "refusal", "function_calls"
REPLIES = "tool", *REPLY_ROLES
SPELLED_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")

# It gets a name for an image part, and the part. None leaves the part as a place for an image.
ImageReader = Callable[[str, dict[str, Any]], Image | None]


def _refuse_image(where: str, part: dict[str, Any]) -> Image:
    raise InputError(f"{where} cannot be read here, where messages must be text")


def read_messages(
    where: str,
    row: dict[str, Any],
    column: str,
    parquet: bool,
    key: str = "data.prompt_key",
    role: str = "user",
    read_image: ImageReader = _refuse_image,
) -> list[Message]:
    """Return the row's messages, with each content a string, a list of parts or None.

    A column of plain text is one message of this `role`.
    """
    if column not in row:
        columns = ", ".join(map(str, row))
        raise InputError(
            f"{where}: column {column!r} ({key}) is missing; the row has {columns:.200}"
        )
    messages = row[column]
    if isinstance(messages, str) and SPELLED_OUT.match(messages):
        raise InputError(
            f"{where}: column {column!r} is text that spells out messages; store the list itself"
        )
    if isinstance(messages, str) and messages:
        messages = [{"role": role, "content": messages}]
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        found = f"it is {messages!r:.200}"
        if isinstance(messages, list) and messages:
            number, odd = next((n, m) for n, m in enumerate(messages, 1) if not _is_message(m))
            found = f"message {number} is {odd!r:.200}"
        raise InputError(
            f"{where}: column {column!r} ({key}) must be a list of "
            f"{{role, content}} messages; {found}"
        )
    for kind in REFUSED_FIELDS:
        if row.get(kind) or any(message.get(kind) for message in messages):
            raise InputError(f"{where}: hybrid3d does not support {kind}")
    for kind in "video", "audio":  # In other data sets, such a column only tells of the row.
        if row.get(kind) and any(f"<{kind}>" in str(each.get("content")) for each in messages):
            raise InputError(f"{where}: hybrid3d does not support {kind}")
    cleaned = []
    for number, message in enumerate(messages, 1):
        if message.get("images"):
            raise InputError(
                f"{where}: message {number} has a field images; put them in its content, as parts"
            )
        message = _clean(where, message, parquet)
        if has_parts(message):
            name = f"{where}: an image in message {number}"
            message["content"] = [
                {"type": "image", "image": read_image(name, part)}
                if is_image_part(part)
                else _text_part(where, part)
                for part in message["content"]
            ]
        cleaned.append(message)
    return cleaned


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and message.get("role")):
        return False
    if message["role"] in REPLIES:
        return True
    if (content := message.get("content")) is None:
        return any(map(message.get, IN_PLACE_OF_CONTENT))
    return isinstance(content, str | list)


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
    if role in REPLIES:
        message["content"] = _reply_text(message.get("content"))
    if has_parts(message):
        parts = message["content"]
        if role == "assistant" and not message.get(REASONING):
            if thoughts := [text for part in parts if (text := _reasoning_in(part))]:
                message[REASONING] = "\n".join(thoughts)
            parts = [part for part in parts if _reasoning_in(part) is None]
        message["content"] = parts or ""
    return message


def _reply_text(content: Any) -> Any:
    """Return a tool's reply as text or as parts. Other data becomes JSON, as in an episode."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") in PART_TYPES for part in parts):
        return content
    return json.dumps(content, ensure_ascii=False, default=str)


def without_nulls(value: Any) -> Any:
    """Remove the null fields that parquet has added to the structs in a value."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _reasoning_in(part: Any) -> str | None:
    """Return the text of a part that is reasoning, as Mistral's and Anthropic's messages have."""
    if not (isinstance(part, dict) and part.get("type") in REASONING_TYPES):
        return None
    for text in (part.get(name) for name in (*REASONING_TYPES, "text")):
        match text:
            case str():
                return text
            case [{"text": str()}, *_] if all(isinstance(each, dict) for each in text):
                return "\n".join(str(each.get("text")) for each in text)
    return None


def _text_part(where: str, part: Any) -> dict[str, Any]:
    match part:
        case str(text):
            return text_part(text)
        case {"text": str(text), **rest} if not rest or rest.get("type") in TEXT_TYPES:
            return text_part(text)
        case dict():
            for name, kind in REFUSED_TYPES.items():
                if part.get("type") == name or part.get(name):
                    raise InputError(f"{where}: hybrid3d does not support {kind} in a message")
    raise InputError(f"{where}: a message's parts must be text or images; got {part!r:.200}")
