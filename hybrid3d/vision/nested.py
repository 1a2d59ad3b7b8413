"""Replaces the handles within a row or its messages by something that a user's code can use."""

from collections.abc import Callable
from operator import is_
from typing import Any

from hybrid3d.vision.image import Image
from hybrid3d.vision.pack import own_file


def with_images_as(convert: Callable[[Image], Any], value: Any) -> Any:
    """Return nested lists and dicts with each handle converted. Others are not copied."""
    if isinstance(value, Image):
        return convert(value)
    if not isinstance(value, list | dict):
        return value
    old = list(value.values()) if isinstance(value, dict) else value
    new = [with_images_as(convert, item) for item in old]
    if all(map(is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else new


def as_plain_data(value: Any) -> Any:
    """Return a value that JSON can hold, with each image as its file's path, or else as None."""
    return with_images_as(own_file, value)
