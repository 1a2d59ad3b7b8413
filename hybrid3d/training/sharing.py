"""Decides which tokens of neighbouring samples are computed once, and where a tree is split."""

from collections.abc import Sequence
from enum import Enum
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch

from hybrid3d.batch.sample import Sample
from hybrid3d.job.role import Role
from hybrid3d.kernels.attention import MOST_COPIES, has_kernels
from hybrid3d.models.attention import AttentionConfig
from hybrid3d.vision.image import between


class Sharing(Enum):
    NONE = "none"
    TRUNK = "trunk"  # only the start that all of a tree's samples have
    TREE = "tree"

    @classmethod
    def of(cls, role: Role, device: torch.device, dtype: torch.dtype) -> "Sharing":
        """Return the most that pays. Some layers copy all that comes before each branch."""
        if not role.share_prompts:
            return cls.NONE
        for layer in role.model.layer_counts:
            if not isinstance(layer.mixer, AttentionConfig):
                return cls.TRUNK
            if device.type == "cuda" and not has_kernels(dtype, layer.mixer.head_dim):
                return cls.TRUNK
        return cls.TREE


class Branch(NamedTuple):
    """A sample in a micro-batch, and its leading tokens that the sample before it has put there."""

    sample: int
    shared: int


def count_tokens(samples: Sequence[Sample], branches: Sequence[Branch]) -> int:
    """Return the packed length of these branches."""
    return sum(samples[index].input_length - shared for index, shared in branches)


def depth_first(samples: Sequence[Sample], indices: Sequence[int]) -> list[int]:
    """Order each tree's samples so that each has the most in common with the one before it."""
    leaves = {index: samples[index].leaf for index in indices}

    def tree(index: int) -> object:
        leaf = leaves[index]
        return leaf and leaf.tree

    def place(index: int) -> int:
        leaf = leaves[index]
        return leaf.tree.places[leaf.number] if leaf else 0

    return [index for _, own in groupby(indices, tree) for index in sorted(own, key=place)]


def as_branches(
    samples: Sequence[Sample], indices: Sequence[int], sharing: Sharing
) -> list[Branch]:
    """Return these samples in this order, each sharing what it can with the one before it.

    Copies of a trunk take memory that no budget counts, so a tree begins anew when it has too many.
    """
    branches: list[Branch] = []
    packed = with_copies = 0  # the tokens of the latest tree
    for index in indices:
        sample = samples[index]
        length = sample.input_length
        shared = _shared_length(samples[branches[-1].sample], sample, sharing) if branches else 0
        too_many = with_copies + length > MOST_COPIES * (packed + length - shared)
        if not shared or (too_many and sample.leaf and sharing is Sharing.TRUNK):
            shared = packed = with_copies = 0
        packed += length - shared
        with_copies += length
        branches.append(Branch(index, shared))
    return branches


def _shared_length(first: Sample, second: Sample, sharing: Sharing) -> int:
    if sharing is Sharing.NONE:
        return 0
    one, other = first.leaf, second.leaf
    if one and other and one.tree is other.tree and one.number != other.number:
        if sharing is Sharing.TRUNK:
            return one.tree.trunk
        return one.tree.common_length(one.number, other.number)
    if first.prefix_key != second.prefix_key:
        return 0
    length = min(len(first.prefix), len(second.prefix))
    if sharing is Sharing.TRUNK and len(first.prefix) != len(second.prefix):
        return 0
    if between(first.images, 0, length) != between(second.images, 0, length):
        return 0
    if first.prefix is second.prefix:
        return length
    return length if np.array_equal(first.prefix[:length], second.prefix[:length]) else 0


def split_trees(
    samples: Sequence[Sample], branches: Sequence[Branch], limit: float
) -> list[list[Branch]]:
    """Cut branches into trees of at most `limit` tokens, or of one sample."""
    trees: list[list[Branch]] = []
    for branch in branches:
        if not branch.shared:
            trees.append([])
        trees[-1].append(branch)
    return [part for tree in trees for part in _split(samples, tree, limit)]


def _split(samples: Sequence[Sample], tree: list[Branch], limit: float) -> list[list[Branch]]:
    """Return the runs of a tree's branches that keep to the limit with the least repetition.

    The first branch of each run must compute again what it has shared.
    """
    added = (samples[index].input_length - shared for index, shared in tree)
    totals = list(accumulate(added, initial=0))
    if totals[-1] <= limit:
        return [tree]
    count = len(tree)
    repeated = [0] * (count + 1)  # the least, if a run begins with this branch
    run_ends = [count] * count
    for start in reversed(range(count)):
        room = totals[start] + limit - tree[start].shared
        end = run_ends[start] = start + 1
        while end < count and totals[end + 1] <= room:
            end += 1
            if repeated[end] <= repeated[run_ends[start]]:
                run_ends[start] = end
        repeated[start] = tree[start].shared + repeated[run_ends[start]]
    runs = []
    start = 0
    while start < count:
        runs.append([Branch(tree[start].sample, 0), *tree[start + 1 : run_ends[start]]])
        start = run_ends[start]
    return runs
