"""Describes how sequences that begin alike form a prefix tree, in two numbers for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hybrid3d.vision.image import Images, first_difference


class Inputs(NamedTuple):
    """All that a model's states depend on in one sequence."""

    ids: np.ndarray  # without the last token, which predicts nothing
    routing: np.ndarray | None = None
    images: Images = ()


@dataclass(frozen=True, eq=False)
class Tree:
    """Says how many leading tokens any two of some sequences have in common.

    It has no tokens, so every rank can know it.
    """

    places: tuple[int, ...]  # of each sequence, in a depth-first walk
    common: tuple[int, ...]  # the tokens that each place has in common with the next

    @classmethod
    def of(cls, sequences: Sequence[Inputs]) -> "Tree":
        keys = [each.ids.astype(np.int32).tobytes() for each in sequences]
        order = sorted(range(len(sequences)), key=keys.__getitem__)
        common = (_common_inputs(sequences[a], sequences[b]) for a, b in pairwise(order))
        return cls(tuple(np.argsort(order).tolist()), tuple(common))

    def common_length(self, first: int, second: int) -> int:
        """Count the leading tokens that two different sequences, by their numbers, can share."""
        low, high = sorted([self.places[first], self.places[second]])
        return min(self.common[low:high])

    @cached_property
    def trunk(self) -> int:
        """The number of leading tokens that all of the sequences have."""
        return min(self.common)


class Leaf(NamedTuple):
    """Names one of a tree's sequences."""

    tree: Tree
    number: int


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Count the leading rows that two arrays, such as sequences of ids, have in common."""
    size = min(len(first), len(second))
    differences = np.nonzero(first[:size] != second[:size])[0]
    return int(differences[0]) if len(differences) else size


def _common_inputs(first: Inputs, second: Inputs) -> int:
    """Count the leading tokens whose states are the same. They never end within an image."""
    length = common_length(first.ids, second.ids)
    length = int(min(length, first_difference(first.images, second.images)))
    if first.routing is not None and second.routing is not None:
        length = common_length(first.routing[:length], second.routing[:length])
    return next((each.start for each in first.images if each.start < length < each.end), length)
