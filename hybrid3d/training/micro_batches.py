"""Cutting a batch into micro-batches, and sharing those out among the DP ranks."""

import heapq
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from hybrid3d.batch.sample import Sample
from hybrid3d.job.role import Budget
from hybrid3d.parallel_state.layout import Layout

TOLERATED_PADDING = 0.03
NO_SHARING = -1  # This is a limit under which no two samples share a prefix.

PrefixGroup = list[int]  # the indices of samples that share one pass over their prefix
MicroBatchPlan = list[PrefixGroup]


class _Piece(NamedTuple):
    """Samples that stay in one micro-batch, and the tokens that they pack into."""

    plan: MicroBatchPlan
    tokens: int


def _input_length(sample: Sample) -> int:
    """Count the tokens after the prefix that go into the model, which the last does not."""
    return max(0, sample.length - 1)


def count_tokens(samples: Sequence[Sample], prefix_group: PrefixGroup) -> int:
    """Return the packed length of samples that share a prefix, counting the prefix once."""
    prefix = samples[prefix_group[0]].prefix
    return len(prefix) + sum(_input_length(samples[index]) for index in prefix_group)


def _prefix_groups(samples: Sequence[Sample], indices: Sequence[int], limit: float) -> list[_Piece]:
    """Split the samples into runs that share one copy of their prefix when packed.

    Each run packs into at most `limit` tokens, or else has a single sample.
    """
    runs: list[PrefixGroup] = []
    sizes: list[int] = []
    previous = None
    for index in indices:
        sample = samples[index]
        more = _input_length(sample)
        if not (previous and sizes[-1] + more <= limit and sample.shares_prefix_with(previous)):
            runs.append([])
            sizes.append(len(sample.prefix))
        runs[-1].append(index)
        sizes[-1] += more
        previous = sample
    return [_Piece([run], size) for run, size in zip(runs, sizes, strict=True)]


def _joined(pieces: Sequence[_Piece]) -> _Piece:
    plan = [prefix_group for piece in pieces for prefix_group in piece.plan]
    return _Piece(plan, sum(piece.tokens for piece in pieces))


def _as_one_piece(samples: Sequence[Sample], indices: Sequence[int], share: bool) -> _Piece:
    return _joined(_prefix_groups(samples, indices, np.inf if share else NO_SHARING))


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
    share_prefixes: bool,
    groups: Sequence[int] | None = None,
) -> list[list[MicroBatchPlan]]:
    """Return each DP rank's micro-batches: equally many, with about equal numbers of tokens.

    A micro-batch is a list of lists of sample indices that share a prefix, and may be empty. If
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

    if budget.sequences:
        runs = _fill_by_sequences(inseparable, budget.sequences, multiple)
        filled = [_as_one_piece(samples, run, share_prefixes) for run in runs]
    elif groups:
        pieces = [_as_one_piece(samples, members, share_prefixes) for members in inseparable]
        filled = _fill_by_tokens(pieces, budget.tokens, layout, multiple)
    else:
        fair_share = _as_one_piece(samples, live, share=True).tokens / multiple
        limit = min(budget.tokens, fair_share) if share_prefixes else NO_SHARING
        pieces = _prefix_groups(samples, live, limit)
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
    tokens = [sum(count_tokens(samples, prefix_group) for prefix_group in plan) for plan in plans]
    rows = [max(1, -(-count // multiple)) * multiple for count in tokens]
    cheap = max(rows) * len(rows) <= (1 + TOLERATED_PADDING) * sum(rows)
    if layout.chunks > 1 or (layout.pp > 1 and cheap):
        return [max(rows)] * len(rows)
    return rows
