"""Checks the images of rows, leaves only their handles there, and puts those into the messages."""

import os
import re
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from hybrid3d.chat.messages import Message, has_parts, image_part, is_image, text_part
from hybrid3d.config import Config
from hybrid3d.errors import InputError
from hybrid3d.vision.image import Image
from hybrid3d.vision.pack import ImagePack
from hybrid3d.vision.processor import ImageProcessor
from hybrid3d.vision.sources import NO_TOWER, has_source, is_image_part, read_image

MARKER = "<image>"
USUAL_COLUMN = "images"
SINGLE_COLUMN = "image"  # TRL's and LLaVA's. In other data sets, it may name a container's image.
PICTURE_NAME = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
MAX_THREADS = 16

Row = dict[str, Any]


class RowImages(NamedTuple):
    """Says what becomes of a job's images. Without a `pack`, the handles hold their bytes."""

    key: str = USUAL_COLUMN
    message_columns: Collection[str] = ("prompt", "messages", "completion", "chosen", "rejected")
    processor: ImageProcessor | None = None
    pack: ImagePack | None = None
    refusal: str = NO_TOWER  # why there is no processor

    @classmethod
    def of(
        cls, config: Config, processor: ImageProcessor | None, pack: ImagePack | None
    ) -> "RowImages":
        data = config.data
        columns = [data.prompt_key]
        if not config.generates:
            columns = [data.messages_key, "prompt", "completion", "chosen", "rejected"]
        if config.command == "rm":
            return cls(data.image_key, columns, refusal="`hybrid3d rm` reads no images")
        if config.generates and config.reward.reward_model.enable:
            refusal = "the reward model (reward.reward_model.enable) reads no images"
            return cls(data.image_key, columns, refusal=refusal)
        return cls(data.image_key, columns, processor, pack)

    def of_rows(
        self, rows: Iterable[tuple[str, Row]], folder: Path | None
    ) -> Generator[tuple[str, Row | InputError], None, None]:
        """Yield what `of_row` returns or raises for each row. Threads work a few rows ahead."""
        count = min(MAX_THREADS, len(os.sched_getaffinity(0)))
        ahead: deque[tuple[str, Future[Row] | Row]] = deque()
        with ThreadPoolExecutor(count, "hybrid3d-images") as threads:
            for where, row in rows:
                if self._may_have_images(row) or (self.processor and self._stray_column(row)):
                    ahead.append((where, threads.submit(self.of_row, where, row, folder)))
                else:
                    ahead.append((where, row))
                while ahead and (len(ahead) > 2 * count or not isinstance(ahead[0][1], Future)):
                    yield _outcome(*ahead.popleft())
            while ahead:
                yield _outcome(*ahead.popleft())
        if self.pack:
            self.pack.flush()

    def of_row(self, where: str, row: Row, folder: Path | None = None) -> Row:
        """Return a row with a handle in place of each picture. Paths may start at `folder`."""
        row = dict(row)
        if self.processor and (stray := self._stray_column(row)):
            raise InputError(
                f"{where}: its messages have a place for an image, and its column {self.key!r} has "
                f"none; for the pictures in {stray!r}, set data.image_key={stray}"
            )
        if column := self._image_column(where, row):
            handles = [
                self._read(f"{where}: image {number} of column {column!r}", source, folder)
                for number, source in enumerate(_listed(row[column]), 1)
            ]
            is_list = isinstance(row[column], list | tuple | np.ndarray)
            row[column] = handles if is_list else handles[0]
        for column in self.message_columns:
            if isinstance(row.get(column), list):
                row[column] = [
                    self._of_message(f"{where}: an image in message {number}", message, folder)
                    for number, message in enumerate(row[column], 1)
                ]
        return row

    def finds_images(self, row: Row) -> bool:
        """Tell whether a job with a tower would find an image in this row."""
        single = _listed(row.get(SINGLE_COLUMN))[:1]
        has_picture = self._may_have_images(row) or any(map(_is_surely_a_picture, single))
        return has_picture or bool(self._stray_column(row))

    def _stray_column(self, row: Row) -> str | None:
        """Return the column with a picture, if the row has a place for one that nothing fills."""
        if not any(map(_has_a_place, self._contents(row))):
            return None
        if any(_listed(row.get(name)) for name in (self.key, USUAL_COLUMN, SINGLE_COLUMN)):
            return None
        others = (name for name in row if name not in self.message_columns)
        pictured = (x for x in others if any(map(_is_surely_a_picture, _listed(row[x])[:1])))
        return next(pictured, None)

    def _of_message(self, where: str, message: Any, folder: Path | None) -> Any:
        if not (isinstance(message, dict) and has_parts(message)):
            return message
        parts = [
            image_part(self._read(where, part, folder))
            if is_image_part(part) and has_source(part)
            else part
            for part in message["content"]
        ]
        return message | {"content": parts}

    def _read(self, where: str, source: Any, folder: Path | None) -> Image:
        if not self.processor:
            raise InputError(f"{where} cannot be read, since {self.refusal}")
        image = read_image(where, source, self.processor, allow_paths=True, folder=folder)
        return self.pack.store(image) if self.pack else image

    def _may_have_images(self, row: Row) -> bool:
        if any(_listed(row.get(name)) for name in (self.key, USUAL_COLUMN)):
            return True
        return self._has_single_image(row) or any(
            isinstance(content, list) and any(map(is_image_part, content))
            for content in self._contents(row)
        )

    def _image_column(self, where: str, row: Row) -> str | None:
        if _listed(row.get(self.key)):
            return self.key
        if self.key not in row and _listed(row.get(USUAL_COLUMN)):
            raise InputError(
                f"{where}: it has the column {USUAL_COLUMN!r}, but data.image_key={self.key}"
            )
        return SINGLE_COLUMN if self._has_single_image(row) else None

    def _has_single_image(self, row: Row) -> bool:
        """Tell whether the column `image` is for the model, and not just data about the row."""
        if not (sources := _listed(row.get(SINGLE_COLUMN))):
            return False
        if self.processor and _is_surely_a_picture(sources[0]):
            return True
        return any(map(_has_a_place, self._contents(row)))

    def _contents(self, row: Row) -> Iterator[Any]:
        for value in map(row.get, self.message_columns):
            if isinstance(value, list):
                yield from (each.get("content") for each in value if isinstance(each, dict))
            else:
                yield value


TEXT_ONLY = RowImages()


def _outcome(where: str, row: "Future[Row] | Row") -> tuple[str, Row | InputError]:
    try:
        return where, row.result() if isinstance(row, Future) else row
    except InputError as error:
        return where, InputError(str(error))  # The first one's traceback holds the row's bytes.


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return list(value)
    if isinstance(value, dict) and all(item is None for item in value.values()):
        return []
    return [] if value is None or (isinstance(value, str) and not value) else [value]


def _is_surely_a_picture(source: Any) -> bool:
    if isinstance(source, str):
        return bool(PICTURE_NAME.search(source))
    if isinstance(source, dict):
        return "bytes" in source
    return isinstance(source, bytes | os.PathLike | PIL.Image.Image)


def _has_a_place(content: Any) -> bool:
    if isinstance(content, list):
        return any(is_image_part(part) and not has_source(part) for part in content)
    return isinstance(content, str) and MARKER in content


def handle_in(where: str, part: dict[str, Any]) -> Image | None:
    """Return the handle that `RowImages` has put into a part, or None if the part is a place."""
    if not has_source(part):
        return None
    if not isinstance(part.get("image"), Image):
        raise InputError(f"{where} cannot be read, since {NO_TOWER}")
    return part["image"]


def column_images(row: Row, key: str) -> list[Image]:
    """Return the handles that `RowImages` has put into a row's column of images."""
    columns = (_listed(row.get(name)) for name in (key, SINGLE_COLUMN))
    return next((each for each in columns if each and isinstance(each[0], Image)), [])


def with_images(where: str, messages: list[Message], images: list[Image]) -> list[Message]:
    """Put a column's images in their places: markers in strings, and parts without a picture.

    As in verl, the markers of a row without images stay as text.
    """
    if images:
        messages = list(map(_with_places, messages))
    parts = [part for message in filter(has_parts, messages) for part in message["content"]]
    places = [part for part in parts if is_image(part) and part["image"] is None]
    if len(places) != len(images):
        raise InputError(
            f"{where}: the row's column has {len(images)} images, and its messages have places for "
            f'{len(places)}; a place is {MARKER} in a string, or the part {{"type": "image"}}'
        )
    if not images:
        return messages
    unplaced = iter(images)

    def filled(part: dict[str, Any]) -> dict[str, Any]:
        return image_part(part["image"] or next(unplaced)) if is_image(part) else part

    return [
        message | {"content": list(map(filled, message["content"]))}
        if has_parts(message)
        else message
        for message in messages
    ]


def _with_places(message: Message) -> Message:
    content = message.get("content")
    if not (isinstance(content, str) and MARKER in content):
        return message
    pieces = filter(None, re.split(f"({MARKER})", content))
    place = {"type": "image", "image": None}
    return message | {"content": [place if each == MARKER else text_part(each) for each in pieces]}
