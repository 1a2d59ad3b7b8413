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


def tiles(
    query_ends: list[int], keys: list[np.ndarray], tiling: Tiling
) -> tuple[np.ndarray, np.ndarray, list[LongSequence]]:
    """List the query tiles and key tiles that the kernels' programs work on, the costliest first.

    `keys` has the token indices of each sequence's keys. The results are token indices too.
    A query tile is [its start, its own keys' start and end, its shared keys' start and end].
    A key tile is [its start, its end, the start and end of a span of queries that attend to it,
    the tokens that lie between its keys and those queries' sequence but are no part of it].
    The sequences that cuDNN computes have no tiles, and are listed third.
    """
    long_sequences, bounds = [], []
    for (start, end), own in zip(pairwise(query_ends), keys, strict=True):
        shared = int(own[0]), int(own[0]) + len(own) - (end - start)
        sequence = LongSequence(slice(*shared), slice(start, end))
        if tiling.cudnn and sequence.suits_cudnn:
            long_sequences.append(sequence)
        else:
            bounds.append([start, end, *shared])
    table, window = np.array(bounds, np.int64).reshape(-1, 4), tiling.window or query_ends[-1]
    return _query_tiles(table, window), _key_tiles(table, window), long_sequences


def _query_tiles(bounds: np.ndarray, window: int) -> np.ndarray:
    sequence, first = _ranges(bounds[:, 0], bounds[:, 1], TILE_TOKENS)
    start, end, shared_start, shared_end = bounds[sequence].T
    oldest = first - start - window + 1  # the first key in the window, counted from `start`
    shared_start = np.clip(shared_end + oldest, shared_start, shared_end)
    start = start + np.maximum(oldest, 0) // TILE_TOKENS * TILE_TOKENS
    cost = first - start + shared_end - shared_start
    table = np.column_stack([first, start, end, shared_start, shared_end])
    return table[np.argsort(-cost, kind="stable")]


def _key_tiles(bounds: np.ndarray, window: int) -> np.ndarray:
    low, high = bounds[:, [2, 0]].ravel(), bounds[:, [3, 1]].ravel()  # shared keys, then its own
    part, first = _ranges(low, high, TILE_TOKENS)
    last, (start, end) = np.minimum(first + TILE_TOKENS, high[part]), bounds[part // 2, :2].T
    gap = np.where(part % 2, 0, start - high[part])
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
