"""Says where the images of a packed micro-batch lie, and what they change in it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hybrid3d.vision.image import Image, Images, between, rope_positions


class ImageRows(NamedTuple):
    image: Image
    rows: np.ndarray  # of its tokens; under CP, some may lie outside of this rank's


class SampleWithImages(NamedTuple):
    """Says where a sample with images lies in a micro-batch."""

    rows: np.ndarray  # of all its tokens but the last
    images: Images
    shared: int  # An earlier sample has already put this many of its first tokens there.

    @property
    def fed_images(self) -> Images:
        """Its images, but for one that ends it, on which no output depends."""
        return tuple(each for each in self.images if each.end <= len(self.rows))

    @property
    def new_images(self) -> Images:
        return between(self.fed_images, self.shared, len(self.rows))


def image_rows(samples: Sequence[SampleWithImages], first_row: int) -> list[ImageRows]:
    """Return each image that the micro-batch computes, with its rows counted from `first_row`."""
    return [
        ImageRows(each.image, sample.rows[each.places] - first_row)
        for sample in samples
        for each in sample.new_images
    ]


def image_runs(samples: Sequence[SampleWithImages]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the length of each run of image tokens, and its sample's rows up to its end."""
    for sample in samples:
        for each in sample.new_images:
            length = each.image.tokens.run_length
            for start in each.starts:
                yield length, sample.rows[: start + length]


def mrope_positions(positions: np.ndarray, samples: Sequence[SampleWithImages]) -> np.ndarray:
    """Return the rows' positions on M-RoPE's three axes, given those that they have as text."""
    by_axis = np.tile(positions, (3, 1))
    for sample in samples:
        by_axis[:, sample.rows] = rope_positions(len(sample.rows), sample.fed_images)
    return by_axis
