"""Converts between the pictures of users' code and the forms in which an episode keeps them."""

import base64
import os
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image

from hybrid3d.chat.messages import Message, has_parts, text_part
from hybrid3d.vision.decoding import FORMATS, MAX_FILE_BYTES, encode, encoded_bytes
from hybrid3d.vision.image import Image
from hybrid3d.vision.sources import IMAGE_TYPES, SOURCE_FIELDS, has_source, is_image_part

Part = dict[str, Any]

OTHER_MEDIA = "video", "video_url", "audio", "audio_url", "input_audio"


class Unreadable(NamedTuple):
    """Takes the place of a picture that a worker could not make into bytes."""

    cause: str


def portable(source: Any) -> Any:
    """Return a picture of the user's code in a form that needs neither its process nor its files.

    A file is read at once, since a tool may write its next screenshot to the same path.
    """
    try:
        match source:
            case PIL.Image.Image():
                return encode(source)
            case Mapping():
                held = {name: portable(source[name]) for name in source.keys() & SOURCE_FIELDS}
                return {**source, **held}
            case str() | os.PathLike():
                return _content_or_text(os.fsdecode(source))
            case bytes() | bytearray() | Image() | None:
                return source
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow decodes on first use.
        return Unreadable(f"is a broken image: {error}")
    return Unreadable(f"must be a PIL image, bytes, a path or a data URI; it is {source!r:.200}")


def _content_or_text(text: str) -> bytes | str | Unreadable:
    if text.startswith("data:"):
        return text
    path = os.path.expanduser(text.removeprefix("file://"))
    if not os.path.isfile(path):
        is_path = "." in text and "://" not in path  # Base64 has no dots.
        return Unreadable(f"is missing: there is no file {text!r:.300}") if is_path else text
    if os.path.getsize(path) > MAX_FILE_BYTES:
        return Unreadable(f"({path}) is larger than {MAX_FILE_BYTES // 2**20} MiB")
    return Path(path).read_bytes()


def portable_parts(result: Any) -> list[Part] | None:
    """Return what the user's code has returned as a message's parts, or None if it is other data.

    Parts are a PIL image, or a list of those and of parts in transformers' or OpenAI's form.
    """
    items = result if isinstance(result, list) else [result]
    if not (any(map(_is_picture, items)) or (items is result and _are_text_parts(items))):
        return None
    return [_portable_part(item) for item in items]


def _is_picture(item: Any) -> bool:
    if isinstance(item, PIL.Image.Image):
        return True
    if not isinstance(item, dict):
        return False
    kind = item.get("type")
    if kind in OTHER_MEDIA and kind in item:
        raise ValueError(f"hybrid3d does not support {kind}")
    # A search may list {"type": "image", "url": ...}, which is data for the model to read.
    has_picture = any(item.get(name) is not None for name in ("image", "image_url"))
    return kind in IMAGE_TYPES and has_picture


def _are_text_parts(items: list[Any]) -> bool:
    return bool(items) and all(map(_is_text_part, items))


def _is_text_part(item: Any) -> bool:
    if not (isinstance(item, dict) and isinstance(item.get("text"), str)):
        return False
    return item == text_part(item["text"])


def _portable_part(item: Any) -> Part:
    match item:
        case PIL.Image.Image():
            return portable({"type": "image", "image": item})
        case str(text) | {"type": "text" | "input_text", "text": str(text)}:
            return text_part(text)
        case dict() if is_image_part(item):
            return portable(item)
    raise ValueError(f"beside an image, a list may have only text and images; got {item!r:.200}")


def portable_message(message: Any) -> Any:
    """Return a message of the user's code with its pictures portable. It is checked later."""
    if not (isinstance(message, dict) and has_parts(message)):
        return message
    parts = [portable(part) if is_image_part(part) else part for part in message["content"]]
    return message | {"content": parts}


def with_sources(messages: list[Message], pictures: Sequence[Any]) -> list[Message]:
    """Return messages in which each part that only marks an image's place has its picture."""
    remaining = iter(pictures)

    def filled(part: Any) -> Any:
        if not is_image_part(part):
            return part
        picture = next(remaining, None)
        return part if has_source(part) else {"type": "image", "image": picture}

    return [
        each | {"content": list(map(filled, each["content"]))} if has_parts(each) else each
        for each in messages
    ]


def refuse_other_media(media: Mapping[str, Any], where: str) -> None:
    """Raise if any of these keywords or fields holds video or audio."""
    for name, value in media.items():
        if name.startswith(("video", "audio")) and value is not None and len(value):
            raise ValueError(f"hybrid3d does not support {name} in {where}")


def encoded_part(data: str, mime_type: str | None) -> Part | None:
    """Return a part for MCP's base64, if that is a picture of pixels, which SVG is not."""
    kind = mime_type or ""
    if not kind.startswith("image/") or "+xml" in kind:
        return None
    return {"type": "image", "data": data}


def data_uri(image: Image) -> str:
    encoded = encoded_bytes(image)
    kind = PIL.Image.open(BytesIO(encoded), formats=FORMATS).get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(encoded).decode()}"
