"""Reads an image from any of the forms in which data sets, tools and APIs give one."""

import base64
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes

import PIL.Image

from hybrid3d.errors import InputError
from hybrid3d.vision.decoding import MAX_FILE_BYTES, encode
from hybrid3d.vision.download import download
from hybrid3d.vision.image import FileRange, Image, Options
from hybrid3d.vision.processor import ImageProcessor
from hybrid3d.vision.resizing import read_options

TOWER_KEY = "actor_rollout_ref.model.load_vision_tower"
URL_KEY = "data.allow_image_urls"
NO_TOWER = (
    "the job has no vision tower; that takes a model such as Qwen3-VL or SmolVLM, or Qwen3.5 or "
    f"Gemma 3 with {TOWER_KEY}=true"
)

IMAGE_TYPES = "image", "image_url", "input_image"  # of a message's part
CONTENT_FIELDS = "bytes", "data", "base64", "blob"  # Text in these is base64.
SOURCE_FIELDS = *CONTENT_FIELDS, "image", "image_url", "source", "url", "path", "file_id"
BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]{40,}={0,2}\s*")
SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{0,20})://")


class Encoded(NamedTuple):
    """The bytes of a picture's file, and that file if it is on a disk."""

    content: bytes
    stored: FileRange | None = None


def is_image_part(part: Any) -> bool:
    """Tell whether a part of a message is an image, in the spelling of any API."""
    if not isinstance(part, Mapping):
        return False
    if kind := part.get("type"):
        return kind in IMAGE_TYPES
    return any(part.get(name) is not None for name in IMAGE_TYPES)


def has_source(part: Mapping[str, Any]) -> bool:
    """Tell whether an image part has its picture, or only marks a place for one."""
    return any(part.get(name) is not None for name in SOURCE_FIELDS)


def read_image(
    where: str,
    source: Any,
    processor: ImageProcessor | None,
    allow_paths: bool = False,
    folder: Path | None = None,
) -> Image:
    """Check a picture and return its handle. This blocks, and any thread may call it.

    `source` is bytes, a path, a URI, base64, a PIL image, or a dict or a message's part that holds
    one of those. A relative path may start at `folder` or at the working directory. Errors begin
    with `where`, which names the image.
    """
    if not processor:
        raise InputError(f"{where} cannot be read, since {NO_TOWER}")
    source, options = _unwrapped(where, source, processor.settings.max_pixels)
    match source:
        case Image():
            return source
        case PIL.Image.Image():
            encoded = Encoded(_of_picture(where, source))
        case bytes() | bytearray() | memoryview():
            encoded = Encoded(bytes(source))
        case str() | os.PathLike():
            allow_urls = processor.settings.allow_urls
            encoded = _of_text(where, os.fsdecode(source), allow_paths, allow_urls, folder)
        case _:
            raise InputError(
                f"{where} must be bytes, a path, a data URI or a PIL image, or a dict with one as "
                f"bytes, path or image; it is {source!r:.200}"
            )
    if encoded.stored:
        where = f"{where} ({encoded.stored.path})"
    return processor.image(where, encoded.content, encoded.stored, options)


def _unwrapped(where: str, source: Any, max_pixels: int) -> tuple[Any, Options]:
    """Return what a dict holds, however deep, and the sizes that it asks for."""
    fields: dict[str, Any] = {}
    while isinstance(source, Mapping) and has_source(source):
        fields = {name: value for name, value in source.items() if value is not None} | fields
        name = next(name for name in SOURCE_FIELDS if source.get(name) is not None)
        source = source[name]
        if name == "file_id":
            raise InputError(f"{where} is a file_id; give the picture itself, as a data URI")
        if name in CONTENT_FIELDS and isinstance(source, str) and not source.startswith("data:"):
            source = _of_base64(where, source)
    return source, read_options(where, fields, max_pixels)


def _of_picture(where: str, picture: PIL.Image.Image) -> bytes:
    try:
        return encode(picture)
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow decodes on first use.
        raise InputError(f"{where} is a broken image: {error}") from error


def _of_text(
    where: str, text: str, allow_paths: bool, allow_urls: bool, folder: Path | None
) -> Encoded:
    if text.startswith("data:"):
        header, _, data = text.partition(",")
        if header.endswith(";base64"):
            return Encoded(_of_base64(where, unquote(data)))
        return Encoded(unquote_to_bytes(data.encode(errors="replace")))
    scheme = found[1].lower() if (found := SCHEME.match(text)) else None
    if scheme in ("http", "https"):
        if not allow_urls:
            raise InputError(f"{where} is a URL, which is fetched only with {URL_KEY}=true")
        return Encoded(download(where, text))
    if scheme not in (None, "file"):
        raise InputError(f"{where} is at {scheme}://, which cannot be read; copy it to a disk")
    if BASE64.fullmatch(text) and not (allow_paths and _existing(text, folder)):
        return Encoded(_of_base64(f"{where} is no file, and", text))
    if not allow_paths:
        raise InputError(f"{where} must be a data URI or base64, since no file is read for it")
    if scheme:  # qwen-vl-utils takes the rest as it is, and a proper URI is quoted.
        text = text[len("file://") :].removeprefix("localhost")
        text = text if _existing(text, folder) else unquote(text)
    return _of_file(where, text, folder)


def _of_base64(where: str, text: str) -> bytes:
    dense = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(dense + "=" * (-len(dense) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise InputError(f"{where} is not valid base64: {error}") from None


def _existing(name: str, folder: Path | None) -> list[str]:
    """List the different files that a name may mean."""
    if "\0" in name:
        return []
    name = os.path.expanduser(name)
    paths = [name, os.path.join(folder, name)] if folder else [name]
    return sorted({os.path.realpath(path) for path in paths if os.path.isfile(path)})


def _of_file(where: str, name: str, folder: Path | None) -> Encoded:
    paths = _existing(name, folder)
    if not paths:
        places = ""
        if not name.startswith(("/", "~")):
            places = " in the working directory" + (f" or in {folder}" if folder else "")
        raise InputError(f"{where} is missing: there is no file {name!r:.300}{places}")
    if len(paths) > 1:
        raise InputError(f"{where} could be {' or '.join(paths)}; give its whole path")
    (path,) = paths
    try:
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise InputError(f"{where} ({path}) is larger than {MAX_FILE_BYTES // 2**20} MiB")
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{where} ({path}) cannot be read: {error.strerror}") from error
    return Encoded(content, FileRange(path, 0, len(content)))
