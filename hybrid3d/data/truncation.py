"""Cuts a sequence of ids to a limit, and never through an image."""

from collections.abc import Callable

import numpy as np

from hybrid3d.errors import InputError
from hybrid3d.vision.image import Images, between, moved

TRUNCATIONS: dict[str, Callable[[list[int], int], list[int]]] = {
    "left": lambda ids, limit: ids[-limit:],
    "right": lambda ids, limit: ids[:limit],
    "middle": lambda ids, limit: ids[: limit // 2] + ids[limit // 2 - limit :],
}
DELIMITERS = 2  # the most tokens on each side of an image that open or close it


def kept_places(
    where: str, side: str, length: int, limit: int, images: Images
) -> tuple[np.ndarray, Images]:
    """Return the indices that a cut keeps, and the images among those, or refuse to lose one."""
    kept = np.array(TRUNCATIONS[side](list(range(length)), limit), np.int64)
    placed: Images = ()
    for number, each in enumerate(images, 1):
        start = max(each.start - DELIMITERS, 0)
        end = min(each.end + DELIMITERS, length)
        first, last = map(int, kept.searchsorted([start, end]))
        if last - first != end - start:
            raise InputError(
                f"{where}: it has {length} tokens, and data.truncation={side} would cut its image "
                f"{number} to leave {limit}; raise that limit, make the images smaller with "
                "data.mm_processor_kwargs, or set data.filter_overlong_prompts=true"
            )
        placed += moved([each], first - start)
    return kept, placed


def end_between_images(limit: int, images: Images) -> tuple[int, Images]:
    """Return the last place up to `limit` that is within no image, and the images before it."""
    for each in reversed(images):
        if limit < each.end + DELIMITERS:
            limit = min(limit, max(each.start - DELIMITERS, 0))
    return limit, between(images, 0, limit)
