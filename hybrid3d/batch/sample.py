"""Defines `Sample`, the only input to a model."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from hybrid3d.vision.image import Images, between, first_difference


@dataclass(eq=False, slots=True)
class Sample:
    """One sequence of token ids, and the tokens in it whose outputs are wanted.

    A token's output comes from the tokens before it: its log-prob, or the value of that state. The
    sequence is `prefix` and then `ids`. Neighbours with the same prefix compute it once. Every rank
    has the fields down to `images`, and only the `owner` rank needs the rest.
    """

    prefix: np.ndarray  # at least one token, and none whose output is wanted
    length: int  # of `ids`
    num_outputs: int  # the tokens that `mask` keeps
    owner: int = 0
    prefix_key: Hashable = None  # Equal prefixes are shared only if this is equal too.
    images: Images = ()  # Only the owner needs those after the prefix.

    ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    mask: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    # The experts to replay, as [positions, expert layers, top k], for all but the last token.
    routing: np.ndarray | None = None

    @classmethod
    def of(cls, ids: ArrayLike, mask: ArrayLike, images: Images = ()) -> "Sample":
        """Return a sample that has an output for each of the `ids` whose `mask` is true."""
        ids = _token_ids(ids)
        mask = np.asarray(mask)
        if mask.shape != ids.shape or not np.array_equal(mask, mask.astype(bool)):
            raise ValueError(f"a sample's mask must have a 0 or a 1 for each of its {len(ids)} ids")
        mask = mask.astype(bool)
        if mask[0] or not mask.any():
            raise ValueError(
                "a sample's mask must keep some token, but not the first, which nothing predicts"
            )
        if any(each.end > len(ids) or mask[each.start : each.end].any() for each in images):
            raise ValueError("a sample's images must lie within its ids, and outside of its mask")
        first = int(mask.argmax())
        return cls(
            prefix=ids[:first],
            length=len(ids) - first,
            num_outputs=int(mask.sum()),
            images=tuple(images),
            ids=ids[first:],
            mask=mask[first:],
        )

    @classmethod
    def at_end(cls, ids: ArrayLike) -> "Sample":
        """Return a sample with one output, which follows all the `ids`, as a reward does."""
        never_read = np.zeros(1, np.int32)
        return cls(_token_ids(ids), 1, 1, ids=never_read, mask=np.ones(1, bool))

    @property
    def prefix_images(self) -> Images:
        return between(self.images, 0, len(self.prefix))

    def shares_prefix_with(self, other: "Sample") -> bool:
        if self.prefix_key != other.prefix_key:
            return False
        if (self.images or other.images) and self.prefix_images != other.prefix_images:
            return False
        return self.prefix is other.prefix or np.array_equal(self.prefix, other.prefix)

    def with_prefix_of(self, length: int) -> "Sample":
        """Return the same sequence, with only its first `length` tokens as the prefix."""
        moved = self.prefix[length:]
        return replace(
            self,
            prefix=self.prefix[:length],
            length=len(moved) + self.length,
            ids=np.concatenate([moved, self.ids]),
            mask=np.concatenate([np.zeros(len(moved), bool), self.mask]),
        )


def _token_ids(ids: ArrayLike) -> np.ndarray:
    ids = np.asarray(ids)
    if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
        raise ValueError("a sample's ids must be a flat list of one or more integers")
    return ids


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Count the leading ids that two sequences have in common."""
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size


def with_common_prefix(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Return the samples with the start that all of them share as their prefix, if there is one."""
    length = min(common_length(samples[0].prefix, each.prefix) for each in samples)
    for each in samples:
        length = int(min(length, first_difference(samples[0].images, each.images)))
    if not length:
        return samples
    return [each.with_prefix_of(length) for each in samples]
