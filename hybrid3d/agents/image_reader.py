"""Makes handles of the pictures that reach an episode, away from the event loop and once each."""

import asyncio
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from hashlib import sha256
from threading import Lock
from typing import Any, TypeVar

import PIL.Image
from PIL import ImageOps

from hybrid3d.agents.pictures import Part, Unreadable, data_uri, portable
from hybrid3d.chat.messages import image_part
from hybrid3d.errors import InputError, RunError
from hybrid3d.vision import resizing
from hybrid3d.vision.decoding import picture_of
from hybrid3d.vision.image import Image
from hybrid3d.vision.nested import with_images_as
from hybrid3d.vision.processor import ImageProcessor
from hybrid3d.vision.sources import NO_TOWER, SOURCE_FIELDS, has_source, is_image_part, read_image

T = TypeVar("T")

# Agents' blocking clients may fill the event loop's own threads, and then wait for these.
_THREADS = ThreadPoolExecutor(8, "hybrid3d-images")
_LOADING = Lock()  # Episodes may share a PIL image that has yet to read its file.


class ImageReader:
    """Reads pictures, and knows again those that it has read or handed out."""

    def __init__(self, processor: ImageProcessor | None) -> None:
        self._processor = processor
        self._known: dict[Hashable, Image] = {}

    async def images(self, where: str, sources: Any, allow_paths: bool = False) -> list[Image]:
        """Return the handles of one picture, or of a list of them.

        In a job without a tower it raises a RunError, as every other episode would fail alike.
        """
        if not isinstance(sources, list | tuple):
            sources = [] if sources is None else [sources]
        if all(isinstance(each, Image) for each in sources):
            return list(sources)
        if not self._processor:
            raise RunError(f"{where} cannot be read, since {NO_TOWER}")
        return await _in_a_thread(lambda: [self._read(where, x, allow_paths) for x in sources])

    async def parts(self, where: str, parts: Sequence[Any], allow_paths: bool = False) -> list[Any]:
        """Return a message's parts with the images in the standard form, whatever their API's."""
        pictures = [_handle_or_part(part) for part in parts if is_image_part(part)]
        images = iter(await self.images(where, pictures, allow_paths))
        return [image_part(next(images)) if is_image_part(part) else part for part in parts]

    async def messages(
        self, where: str, messages: Sequence[Any], allow_paths: bool = False, field: str = "content"
    ) -> list[Any]:
        """Return messages with the images in their `field` read. The rest is left unchecked."""
        read = list(messages)
        for index, message in enumerate(messages):
            content = message.get(field) if isinstance(message, dict) else None
            if isinstance(content, list) and any(map(is_image_part, content)):
                name = f"{where}: an image in message {index + 1}"
                read[index] = message | {field: await self.parts(name, content, allow_paths)}
        return read

    async def as_pictures(self, value: T) -> T:
        """Return a row or messages with a PIL image for each handle, as verl's loops get them."""
        return await self._handed_out(value, picture_of)

    async def as_data_uris(self, value: T) -> T:
        """Return a row or messages with a data URI for each handle, which a client can send."""
        return await self._handed_out(value, data_uri)

    async def _handed_out(self, value: T, convert: Callable[[Image], Any]) -> T:
        """Remember each image, so that it comes back with the sizes that its row asked for."""

        @cache
        def source_of(image: Image) -> Any:
            source = convert(image)
            self._known[_key(source, {})] = image
            return source

        has_images = self._processor and with_images_as(lambda _: None, value) is not value
        if not has_images:
            return value
        return await _in_a_thread(lambda: with_images_as(source_of, value))

    def _read(self, where: str, source: Any, allow_paths: bool) -> Image:
        key = _key(*_innermost(source))
        if key in self._known:
            return self._known[key]
        if allow_paths:
            source = portable(source)
        held, _ = _innermost(source)
        if isinstance(held, Unreadable):
            raise InputError(f"{where} {held.cause}")
        image = read_image(where, source, self._processor)
        if key:
            self._known[key] = image
        return image


async def _in_a_thread(function: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, function)


def _handle_or_part(part: Part) -> Any:
    return part["image"] if isinstance(part.get("image"), Image) else part


def _innermost(source: Any) -> tuple[Any, dict[str, Any]]:
    """Return what a part or a dict holds, and the fields around it, with the name of its own."""
    fields: dict[str, Any] = {}
    while isinstance(source, Mapping) and has_source(source):
        name = next(name for name in SOURCE_FIELDS if source.get(name) is not None)
        fields = {**source, **fields, "held as": name}
        source = source[name]
    return source, fields


def _key(held: Any, fields: Mapping[str, Any]) -> Hashable:
    """Identify a picture by its content, as a loop may draw on one. A path or a URL has no key."""
    if isinstance(held, PIL.Image.Image):
        content = _pixels_digest(held)
    elif isinstance(held, str) and held.startswith("data:"):
        content = sha256(held.partition(",")[2].encode(errors="replace")).digest()
    elif isinstance(held, str) and fields.get("held as") == "data":  # as Anthropic's base64
        content = sha256(held.encode(errors="replace")).digest()
    else:
        return None
    return content and (content, *(repr(fields.get(name)) for name in resizing.FIELDS))


def _pixels_digest(picture: PIL.Image.Image) -> bytes | None:
    try:
        with _LOADING:
            picture.load()
        seen = ImageOps.exif_transpose(picture).convert("RGB")
    except (OSError, ValueError, SyntaxError, EOFError):  # Reading it will say what is wrong.
        return None
    return sha256(repr(seen.size).encode() + seen.tobytes()).digest()
