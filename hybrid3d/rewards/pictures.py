"""Turns the handles in a call's responses into what a reward function can use, in its worker."""

from functools import cache
from typing import Any

from hybrid3d.rewards.functions import Response
from hybrid3d.vision.decoding import picture_of
from hybrid3d.vision.nested import as_plain_data, with_images_as

MESSAGE_FIELDS = "response_messages", "prompt_messages"  # of `extra_info`


class Pictures:
    """Decodes each image of one call once, and only if the function is given it."""

    def __init__(self) -> None:
        self._decode = cache(picture_of)

    def within(self, value: Any) -> Any:
        """Return a value with a PIL picture for each handle."""
        return with_images_as(self._decode, value)

    def field(self, response: Response, name: str) -> Any:
        """Return a response's field. Only `images` has pictures, so that the others suit JSON."""
        value = getattr(response, name)
        if name == "images":
            return self.within(value)
        if name == "extra_info":
            messages = value.keys() & MESSAGE_FIELDS
            return value | {key: as_plain_data(value[key]) for key in messages}
        return as_plain_data(value) if name in ("prompt", "row") else value
