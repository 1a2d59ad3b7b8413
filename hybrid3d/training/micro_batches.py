"""Cutting a batch into micro-batches, and sharing those out among the DP ranks."""

import heapq
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from hybrid3d.batch.sample import Sample
from hybrid3d.job.role import Budget
from hybrid3d.parallel_state.layout import Layout
from hybrid3d.training.sharing import (
    Branch,
    Sharing,
    as_branches,
    count_tokens,
    depth_first,
    split_trees,
)

TOLERATED_PADDING = 0.03

MicroBatchPlan = list[Branch]


class _Piece(NamedTuple):
    """Samples that stay in one micro-batch, and the tokens that they pack into."""

    plan: MicroBatchPlan
    tokens: int

    @classmethod
    def of(cls, samples: Sequence[Sample], plan: MicroBatchPlan) -> "_Piece":
        return cls(plan, count_tokens(samples, plan))


def _joined(pieces: Sequence[_Piece]) -> _Piece:
    plan = [branch for piece in pieces for branch in piece.plan]
    return _Piece(plan, sum(piece.tokens for piece in pieces))


def _spread(pieces: Sequence[_Piece], bins: int, most: float = np.inf) -> list[list[int]]:
    """Balance pieces over `bins` by size, at most `most` in each, and return each bin's indices.

    The largest piece goes first, and each goes into the lightest bin that still has room.
    """
    contents: list[list[int]] = [[] for _ in range(bins)]
    loads = [(0, index) for index in range(bins)]
    for item in sorted(range(len(pieces)), key=lambda item: -pieces[item].tokens):
        load, index = heapq.heappop(loads)
        contents[index].append(item)
        if len(contents[index]) < most:
            heapq.heappush(loads, (load + pieces[item].tokens, index))
    return contents


def plan_micro_batches(
    samples: Sequence[Sample],
    budget: Budget,
    layout: Layout,
    sharing: Sharing,
    groups: Sequence[int] | None = None,
) -> list[list[MicroBatchPlan]]:
    """Return each DP rank's micro-batches: equally many, with about equal numbers of tokens.

    A micro-batch may be empty. If
    `groups` gives each sample's group, a group stays whole and in order. A micro-batch exceeds the
    budget only if a single sample, or a single such group, does.
    """
    dp = layout.cp_groups
    multiple = dp
    if layout.chunks > 1:  # The interleaved schedule needs whole rounds.
        multiple *= layout.pp
    live = [index for index, sample in enumerate(samples) if sample.num_outputs]
    if groups:
        inseparable = [list(members) for _, members in groupby(live, groups.__getitem__)]
    else:
        inseparable = [[index] for index in live]

    def as_piece(indices: list[int]) -> _Piece:
        order = indices if groups else depth_first(samples, indices)
        return _Piece.of(samples, as_branches(samples, order, sharing))

    if budget.sequences:
        filled = list(map(as_piece, _fill_by_sequences(inseparable, budget.sequences, multiple)))
    elif groups:
        filled = _fill_by_tokens(list(map(as_piece, inseparable)), budget.tokens, layout, multiple)
    else:
        whole = as_piece(live)
        trees = split_trees(samples, whole.plan, min(budget.tokens, whole.tokens / multiple))
        pieces = [_Piece.of(samples, tree) for tree in trees]
        filled = _fill_by_tokens(pieces, budget.tokens, layout, multiple)
    by_rank = _spread(filled, dp, most=len(filled) // dp)
    return [[filled[index].plan for index in own] for own in by_rank]


def _fill_by_sequences(inseparable: list[list[int]], budget: int, multiple: int) -> list[list[int]]:
    """Return the samples of each micro-batch. Empty ones bring their count to a `multiple`."""
    runs: list[list[int]] = [[]]
    for members in inseparable:
        if runs[-1] and len(runs[-1]) + len(members) > budget:
            runs.append([])
        runs[-1] += members
    return runs + [[] for _ in range(-len(runs) % multiple)]


def _fill_by_tokens(
    pieces: list[_Piece], budget: int, layout: Layout, multiple: int
) -> list[_Piece]:
    """Return the fewest micro-batches that keep to the token budget."""
    needed = -(-sum(min(piece.tokens, budget) for piece in pieces) // budget)
    full_pipeline = min(layout.pp, len(pieces) // layout.cp_groups) * layout.cp_groups
    count = max(1, needed, full_pipeline)
    while True:
        count += -count % multiple
        bins = [[pieces[item] for item in sorted(items)] for items in _spread(pieces, count)]
        if all(len(each) == 1 or sum(piece.tokens for piece in each) <= budget for each in bins):
            return [_joined(each) for each in bins]
        count += 1 + count // 32


def row_multiple(layout: Layout) -> int:
    """Return what a row's length is a multiple of. TP and CP split it evenly, and FP8 needs 16."""
    return 16 * layout.tp * layout.cp


def padded_lengths(
    samples: Sequence[Sample], plans: Sequence[MicroBatchPlan], layout: Layout
) -> list[int]:
    """Return the padded length of each of a rank's micro-batches.

    With unequal lengths, pipeline stages must exchange tensor shapes and wait for them. So the
    lengths are made equal where that adds little padding, and always for the interleaved schedule,
    which requires it.
    """
    multiple = row_multiple(layout)
    tokens = [count_tokens(samples, plan) for plan in plans]
    rows = [max(1, -(-count // multiple)) * multiple for count in tokens]
    cheap = max(rows) * len(rows) <= (1 + TOLERATED_PADDING) * sum(rows)
    if layout.chunks > 1 or (layout.pp > 1 and cheap):
        return [max(rows)] * len(rows)
    return rows
