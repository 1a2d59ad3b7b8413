"""Divides a packed micro-batch's attention into the tiles that the Triton kernels work on."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hybrid3d.kernels.long_attention import LongSequence

# A tile has TILE_TOKENS tokens, and a program that computes dk and dv covers at most QUERY_SPAN
# queries. These values were the fastest on an H200.
TILE_TOKENS, QUERY_SPAN = 64, 1024


class Tiling(NamedTuple):
    """Holds what a layer's tiles depend on, besides the micro-batch."""

    window: int | None = None
    cudnn: bool = True  # cuDNN computes the long sequences

    @classmethod
    def of(cls, window: int | None, sinks: bool, head_dim: int) -> "Tiling":
        return cls(window, not (window or sinks or head_dim > 128))


class TileTables(NamedTuple):
    """Lists the tiles that the kernels' programs work on, the costliest first, by token indices.

    A "gap" counts the tokens that lie between some keys and their queries' own sequence, but are no
    part of it. The sequences that cuDNN computes have no tiles.
    """

    # A tile's start, its own keys' start and end, and its shared keys' start and end.
    queries: np.ndarray
    # A tile's start and end, the start and end of a span of queries that attend to it, and the gap.
    keys: np.ndarray
    long_sequences: list[LongSequence]
    # In a tree, a sequence's shared keys may lie in several places. Then this has the start, the
    # end and the gap of each of their tiles, and a query tile's last two numbers are rows here.
    shared: np.ndarray | None = None


def tiles(query_ends: list[int], keys: list[np.ndarray], tiling: Tiling) -> TileTables:
    """Return the tiles of sequences whose keys have these token indices."""
    long_sequences = []
    bounds: list[tuple[int, int]] = []
    stretches = []  # of shared keys: a sequence's number, their start and end, and the gap
    for (start, end), own in zip(pairwise(query_ends), keys, strict=True):
        shared = _stretches(own[: len(own) - (end - start)], start)
        if len(shared) == 1:
            sequence = LongSequence(slice(*shared[0][:2]), slice(start, end))
            if tiling.cudnn and sequence.suits_cudnn:
                long_sequences.append(sequence)
                continue
        stretches += [(len(bounds), *each) for each in shared]
        bounds.append((start, end))
    table = np.array(bounds, np.int64).reshape(-1, 2)
    parts = np.array(stretches, np.int64).reshape(-1, 4)
    window = tiling.window or query_ends[-1]
    of_queries, of_shared = _query_tiles(table, parts, window)
    return TileTables(of_queries, _key_tiles(table, parts, window), long_sequences, of_shared)


def _stretches(shared: np.ndarray, own_start: int) -> list[tuple[int, int, int]]:
    """Return the start, the end and the gap of each stretch of neighbours among shared keys.

    Without any such keys there is one empty stretch.
    """
    if not len(shared):
        return [(own_start, own_start, 0)]
    stretches = []
    breaks = (np.flatnonzero(np.diff(shared) != 1) + 1).tolist()
    for first, after in pairwise([0, *breaks, len(shared)]):
        end = int(shared[after - 1]) + 1
        stretches.append((int(shared[first]), end, own_start - end - (len(shared) - after)))
    return stretches


def _query_tiles(
    bounds: np.ndarray, stretches: np.ndarray, window: int
) -> tuple[np.ndarray, np.ndarray | None]:
    sequence, first = _ranges(bounds[:, 0], bounds[:, 1], TILE_TOKENS)
    start, end = bounds[sequence].T
    oldest = first - window + 1  # the first key in the window, if there were no gaps
    shared = None
    if len(stretches) == len(bounds):
        _, shared_start, shared_end, gap = stretches[sequence].T
        shared_start = np.clip(oldest - gap, shared_start, shared_end)
        shared_keys = shared_end - shared_start
    else:
        owner, shared = _cut(stretches)
        # Each sequence's tiles are in order, so one search finds its first in the window.
        stride = bounds[-1, 1] + 1
        reaches = owner * stride + shared[:, 1] + shared[:, 2]
        shared_start = np.searchsorted(reaches, sequence * stride + np.maximum(oldest, 0), "right")
        shared_end = np.searchsorted(owner, sequence, "right")
        shared_keys = (shared_end - shared_start) * TILE_TOKENS
    start = start + np.maximum(oldest - start, 0) // TILE_TOKENS * TILE_TOKENS
    cost = first - start + shared_keys
    table = np.column_stack([first, start, end, shared_start, shared_end])
    return table[np.argsort(-cost, kind="stable")], shared


def _cut(stretches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut stretches of keys into tiles. Return each one's sequence, and its start, end and gap."""
    stretch, first = _ranges(stretches[:, 1], stretches[:, 2], TILE_TOKENS)
    sequence, _, end, gap = stretches[stretch].T
    return sequence, np.column_stack([first, np.minimum(first + TILE_TOKENS, end), gap])


def _key_tiles(bounds: np.ndarray, stretches: np.ndarray, window: int) -> np.ndarray:
    own = np.column_stack([np.arange(len(bounds)), bounds, np.zeros(len(bounds), np.int64)])
    stretches = np.concatenate([stretches, own])
    sequence, keys = _cut(stretches[np.argsort(stretches[:, 0], kind="stable")])
    first, last, gap = keys.T
    start, end = bounds[sequence].T
    start = np.maximum(first, start)
    end = np.clip(last + gap + window - 1, start, end)
    tile, query = _ranges(start, end, QUERY_SPAN)
    query_end = np.minimum(query + QUERY_SPAN, end[tile])
    order = np.argsort(query - query_end, kind="stable")
    return np.column_stack([first[tile], last[tile], query, query_end, gap[tile]])[order]


def _ranges(starts: np.ndarray, stops: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Join `range(start, stop, step)` for each pair; return each value's pair, and the values."""
    counts = -(-(stops - starts) // step)
    pair = np.repeat(np.arange(len(starts)), counts)
    return pair, starts[pair] + step * (np.arange(len(pair)) - (counts.cumsum() - counts)[pair])
