"""Defines `Sample`, the only input to a model."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from hybrid3d.batch.tree import Inputs, Leaf, Tree
from hybrid3d.vision.image import Images


@dataclass(eq=False, slots=True)
class Sample:
    """One sequence of token ids, and the tokens in it whose outputs are wanted.

    A token's output comes from the tokens before it: its log-prob, or the value of that state. The
    sequence is `prefix` and then `ids`. Neighbours compute their common start once: all of it if
    they are leaves of one tree, and else a prefix that both begin with. Every rank has the fields
    down to `images`, and only the `owner` rank needs the rest.
    """

    prefix: np.ndarray  # at least one token, and none whose output is wanted
    length: int  # of `ids`
    num_outputs: int  # the tokens that `mask` keeps
    owner: int = 0
    prefix_key: Hashable = None  # Equal prefixes are shared only if this is equal too.
    leaf: Leaf | None = None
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
    def input_length(self) -> int:
        """The number of tokens that go into the model, which the last does not."""
        return len(self.prefix) + max(0, self.length - 1)

    def input_ids(self, start: int = 0) -> np.ndarray:
        """Return the ids that go into the model, from this place on."""
        own_start = max(0, start - len(self.prefix))
        return np.concatenate([self.prefix[start:], self.ids[own_start:-1]])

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


def as_tree(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples as the leaves of one tree. This needs their tokens."""
    if len(samples) == 1:
        return [replace(samples[0], leaf=None)]
    tree = Tree.of([Inputs(each.input_ids(), each.routing, each.images) for each in samples])
    return [replace(each, leaf=Leaf(tree, number)) for number, each in enumerate(samples)]
