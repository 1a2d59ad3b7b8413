"""Shows images in what a run writes: as a label in texts, as a few facts, and as a thumbnail."""

import base64
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import islice
from typing import Any

import numpy as np

from hybrid3d.chat.messages import Message, images_in, is_image
from hybrid3d.errors import RunError
from hybrid3d.monitor.excerpts import GroupExcerpt, as_json
from hybrid3d.vision.decoding import picture_of
from hybrid3d.vision.image import FileRange, Image, Images, PlacedImage

NAME_LENGTH = 12  # An image's name is the start of its digest.
LABEL = re.compile(rf"\[image ([0-9a-f]{{{NAME_LENGTH}}})\]")
THUMBNAIL_SIDE = 256  # in pixels
JPEG_QUALITY = 60


def _name(image: Image) -> str:
    return image.digest[:NAME_LENGTH]


def _label(image: Image) -> str:
    return f"[image {_name(image)}]"


def labelled_text(ids: np.ndarray, images: Images, decode: Callable[[np.ndarray], str]) -> str:
    """Return the text of token ids, with a label in place of each image's tokens."""
    parts = []
    done = 0
    for each in images:
        parts += [decode(ids[done : each.start]), _label(each.image)]
        done = each.end
    return "".join([*parts, decode(ids[done:])])


def labelled_content(message: Message) -> Any:
    """Return a message's content, which becomes text with labels if it has images."""
    if not images_in([message]):
        return message.get("content")
    parts = message["content"]
    return "".join(_label(part["image"]) if is_image(part) else part["text"] for part in parts)


def describe_image(placed: PlacedImage) -> dict[str, Any]:
    """Return what a dump says of an image. One that lies in a file has that file's path."""
    image = placed.image
    facts = {"digest": image.digest, "start": placed.start, "tokens": image.tokens.total}
    if not isinstance(image.content, FileRange):
        return facts | {"bytes": len(image.content)}
    path, offset, size = image.content
    return facts | {"bytes": size, "path": path, "offset": offset}


def thumbnails_of(images: Iterable[Image], limit: int) -> dict[str, str]:
    """Return a small JPEG file in base64 for each of the first different images, by its name."""
    thumbnails = {}
    for image in islice(dict.fromkeys(images), limit):
        with suppress(RunError):  # A file that has gone must not end the run here.
            picture = picture_of(image)
            picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            picture.info.clear()  # A file's comment would be copied.
            file = BytesIO()
            picture.save(file, "JPEG", quality=JPEG_QUALITY)
            thumbnails[_name(image)] = base64.b64encode(file.getvalue()).decode()
    return thumbnails


def within_bytes(
    thumbnails: Mapping[str, str], groups: Sequence[GroupExcerpt], size: int
) -> dict[str, str]:
    """Return the thumbnails that the groups' texts name, in that order, as far as they fit."""
    taken = {}
    for name in dict.fromkeys(LABEL.findall(as_json(groups))):
        if name in thumbnails and len(thumbnails[name]) <= size:
            taken[name] = thumbnails[name]
            size -= len(thumbnails[name])
    return taken
