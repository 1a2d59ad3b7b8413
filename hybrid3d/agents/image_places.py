"""Finds the images in ids that an agent has put together itself."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hybrid3d.batch.tree import common_length
from hybrid3d.batch.turn import Turn
from hybrid3d.data.prompts import Prompt
from hybrid3d.vision.image import Image, Images
from hybrid3d.vision.processor import ImageProcessor

NO_TOKEN = -1


class Context(NamedTuple):
    """Ids that a turn may be sampled after, and the images in them."""

    ids: list[int]
    images: Images = ()


class ImagePlaces:
    """Knows where the images lie in an episode's prompt, in its `turns` and in what it rendered.

    Ids that begin with one of those keep its places. So a token that the model sampled is never
    taken for a part of an image, even if it is the image token.
    """

    def __init__(self, processor: ImageProcessor | None, prompt: Prompt, turns: list[Turn]) -> None:
        self._processor = processor
        self._turns = turns
        self._rendered = [(prompt.ids, prompt.images)]

    def note(self, context: Context) -> None:
        """Remember the images of a context that the chat template has made."""
        if self._processor:
            self._rendered.append((np.array(context.ids, np.int32), context.images))

    def find(self, context: Sequence[int], images: Sequence[Image] = ()) -> Images:
        """Place the `images` in a context. Without any, it has those of the ids that it extends."""
        if not self._processor:
            return ()
        token = self._processor.settings.token_id
        ids = np.array(context, np.int64)
        if not images and token not in ids:
            return ()
        starts = list(self._known_starts(ids))
        length = max((length for length, _ in starts), default=0)
        known = [placed for size, placed in starts if size == length] or [()]
        ids[:length] = NO_TOKEN
        if images:
            for each in known[-1]:
                ids[each.places] = token
            return self._processor.place("prompt_ids and image_data", ids, images)
        if len(set(known)) > 1:
            raise ValueError(
                "these ids have stood for different images in this episode; give generate their "
                "image_data"
            )
        if token in ids and (known[0] or not self._has_sampled(token)):
            raise ValueError(
                "these ids have image tokens that stand for no image; give generate their "
                "image_data, or send the images in a chat's messages"
            )
        return known[0]

    def _known_starts(self, ids: np.ndarray) -> Iterator[tuple[int, Images]]:
        """Yield how many of the ids each known context accounts for, and its images."""
        for rendered, images in self._rendered:
            if common_length(rendered, ids) == len(rendered):
                yield len(rendered), images
        for turn in self._turns:
            if (same := common_length(turn.all_ids, ids)) >= len(turn.prompt_ids):
                yield same, turn.images

    def _has_sampled(self, token: int) -> bool:
        """Tell whether a token may come from a turn of text that the agent has tokenized again."""
        if any(turn.images for turn in self._turns):
            return False
        return any(token in turn.tokens.ids for turn in self._turns)
