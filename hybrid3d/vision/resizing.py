"""Gives a picture the size that its own dict asks for, before the model's processor gets it."""

from collections.abc import Mapping
from typing import Any

import PIL.Image
from pydantic import PositiveInt, TypeAdapter, ValidationError

from hybrid3d.errors import InputError
from hybrid3d.vision.decoding import LIMIT_KEY
from hybrid3d.vision.image import Options

FIELDS = "max_pixels", "min_pixels", "resized_height", "resized_width"  # of qwen-vl-utils
SIZE = TypeAdapter(PositiveInt)


def read_options(where: str, fields: Mapping[str, Any], limit: int) -> Options:
    """Return the sizes among the fields of an image's dict. None may lead past `limit` pixels."""
    sizes = {}
    for name in FIELDS:
        try:
            if name in fields:
                sizes[name] = SIZE.validate_python(fields[name])
        except ValidationError:
            given = f"{fields[name]!r:.200}"
            raise InputError(f"{where}: {name} must be a positive integer; it is {given}") from None
    if ("resized_height" in sizes) != ("resized_width" in sizes):
        raise InputError(f"{where}: resized_height and resized_width must be given together")
    least = sizes.get("min_pixels", 0)
    if least > sizes.get("max_pixels", least):
        raise InputError(f"{where}: min_pixels is over max_pixels")
    if max(least, sizes.get("resized_height", 0) * sizes.get("resized_width", 0)) > limit:
        raise InputError(f"{where} asks for more pixels than {LIMIT_KEY}={limit}")
    return tuple(sizes.items())


def resized(picture: PIL.Image.Image, options: Options, multiple: int) -> PIL.Image.Image:
    """Return the picture within its own limits, with sides that are multiples of `multiple`."""
    if not options:
        return picture
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    sizes = dict(options)
    if "resized_height" in sizes:  # As in verl, it wins over the limits.
        height, width = sizes["resized_height"], sizes["resized_width"]
        sizes = {}
    else:
        height, width = picture.height, picture.width
    least = sizes.get("min_pixels", multiple**2)
    height, width = smart_resize(height, width, multiple, least, sizes.get("max_pixels", 2**62))
    return picture.resize((width, height))
