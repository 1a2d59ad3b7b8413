"""Defines `Image`, a small handle that stands for a picture, and its place among token ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

Options = tuple[tuple[str, Any], ...]  # the sizes that one picture asks for, sorted by name


class FileRange(NamedTuple):
    """Locates an encoded picture in a file that every rank can read."""

    path: str
    offset: int
    size: int


class ImageTokens(NamedTuple):
    """Says what a picture of one size becomes in a model's text."""

    text: str  # It takes the place of the chat template's marker.
    runs: int  # of image tokens in that text, one for each tile
    grid: tuple[int, int]  # the rows and the columns of tokens in each run

    @property
    def run_length(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def total(self) -> int:
        return self.runs * self.run_length


@dataclass(frozen=True, slots=True)
class Image:
    """Stands for a picture, and holds no pixels. Two are equal if a model sees the same in both."""

    digest: str  # of the encoded picture and its options
    content: bytes | FileRange = field(compare=False, repr=False)  # as in a PNG or JPEG file
    tokens: ImageTokens = field(compare=False, repr=False)
    options: Options = field(default=(), compare=False, repr=False)


class PlacedImage(NamedTuple):
    """An image in a sequence of ids. Only these places get its embeddings, whatever the ids are."""

    image: Image
    starts: tuple[int, ...]  # of its runs of image tokens

    @property
    def start(self) -> int:
        return self.starts[0]

    @property
    def end(self) -> int:
        return self.starts[-1] + self.image.tokens.run_length

    @property
    def places(self) -> np.ndarray:
        """The index of each of its tokens in the sequence."""
        return np.add.outer(self.starts, np.arange(self.image.tokens.run_length)).ravel()

    def without_content(self) -> "PlacedImage":
        """Return it for a rank that needs only its size."""
        return self._replace(image=replace(self.image, content=b""))


Images = tuple[PlacedImage, ...]  # those of one sequence, in their order


def moved(images: Iterable[PlacedImage], distance: int) -> Images:
    """Return the images as they lie once `distance` tokens have been put before them."""
    return tuple(
        PlacedImage(image, tuple(start + distance for start in starts)) for image, starts in images
    )


def between(images: Iterable[PlacedImage], start: int, end: int) -> Images:
    """Return the images that begin at these places of their sequence."""
    return tuple(each for each in images if start <= each.start < end)


def first_difference(first: Images, second: Images) -> float:
    """Return the first place at which two sequences have different images, or infinity."""
    return min((each.start for each in set(first) ^ set(second)), default=np.inf)


def rope_positions(length: int, images: Sequence[PlacedImage]) -> np.ndarray:
    """Return M-RoPE's positions in time, height and width for a sequence, as [3, length].

    An image's tokens count by its rows and columns. The text after it goes on from the largest of
    those, so its positions are lower than its indices.
    """
    positions = np.tile(np.arange(length), (3, 1))
    for each in images:
        rows, columns = each.image.tokens.grid
        origin = positions[0, each.start]
        positions[:, each.start : each.end] = origin + np.indices((1, rows, columns)).reshape(3, -1)
        positions[:, each.end :] += rope_shift([each])
    return positions


def rope_shift(images: Iterable[PlacedImage]) -> int:
    """Return what M-RoPE adds to the index of a token that follows these images."""
    return sum(max(each.image.tokens.grid) - each.image.tokens.total for each in images)
