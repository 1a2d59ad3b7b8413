"""Cuts the cached tokens of a decode batch into chunks, each of which one GPU program attends to.

Long sequences are split so that all programs have work. A prefix that neighbouring rows share,
such as a group's prompt, becomes chunks of its own, which are read once for all of those rows.
"""

import math
from typing import NamedTuple

import numpy as np

MIN_TOKENS = 128  # A sequence is not split into shorter chunks, on average.
FEW_ROWS = 4
MIN_TOKENS_OF_FEW = 32  # So few rows leave most SMs idle, and take as long as one chunk does.
MIN_SHARED = 32  # A shorter prefix is read by each row.
ALIGNMENT = 16
FIELDS = 5


class Chunks(NamedTuple):
    """A batch's chunks, and where their partial results go.

    `table` has a line per chunk: its first row, its number of rows, its first token, its end, and
    its index among the chunks of each of those rows. Row r's partial results are those from
    `offsets[r]` up to `offsets[r + 1]`.
    """

    table: np.ndarray
    offsets: np.ndarray


def upper_bounds(rows: int, wanted: int, max_rows: int) -> tuple[int, int]:
    """Return the most chunks, and the most partial results, that `cut` can make."""
    return rows + rows // 2 + wanted, 2 * rows + wanted * max_rows


def cut(lengths: np.ndarray, shared: np.ndarray, wanted: int, max_rows: int) -> Chunks:
    """Cut sequences into about `wanted` chunks or more, each with at most `max_rows` rows.

    `shared` has the number of leading tokens that each row has in common with the row before it.
    """
    rows = np.arange(len(lengths))
    first_rows, counts, prefixes = _shared_prefixes(shared, max_rows)
    own_starts = np.repeat(prefixes, counts)
    # The segments to cut are the shared prefixes, and then the rest of each row.
    row, count = np.r_[first_rows, rows], np.r_[counts, np.ones_like(rows)]
    start, end = np.r_[np.zeros_like(prefixes), own_starts], np.r_[prefixes, lengths]
    shortest = MIN_TOKENS if len(rows) > FEW_ROWS else MIN_TOKENS_OF_FEW
    size = max(shortest, math.ceil((end - start).sum() / wanted))
    pieces = _ceil_div(end - start, size)
    first_index = _ceil_div(start, size)
    segment = np.repeat(np.arange(len(row)), pieces)
    piece = np.arange(len(segment)) - (pieces.cumsum() - pieces)[segment]
    step = _ceil_div((end - start)[segment], pieces[segment] * ALIGNMENT) * ALIGNMENT
    starts = start[segment] + piece * step
    ends = np.minimum(starts + step, end[segment])
    table = np.stack([row[segment], count[segment], starts, ends, first_index[segment] + piece], 1)
    per_row = (first_index + pieces)[len(first_rows) :]
    # The longest go first. But after many rows' own chunks, shared ones would leave memory idle.
    is_early = (count[segment] > 1) & (len(lengths) > wanted)
    order = np.lexsort([starts - ends, ~is_early])
    return Chunks(table[order], np.r_[0, per_row.cumsum()])


def cut_windows(lengths: np.ndarray, reach: int, wanted: int) -> Chunks:
    """Cut the last `reach` tokens of each sequence, counted from the first of them.

    Windows start at different tokens, so rows share no chunk.
    """
    return cut(np.minimum(lengths, reach), np.zeros_like(lengths), wanted, 1)


def widen(chunks: Chunks, width: int) -> Chunks:
    """Return the same chunks for a batch in which each sequence has `width` rows."""
    table = chunks.table * np.array([width, width, 1, 1, 1])
    per_row = np.diff(chunks.offsets).repeat(width)
    return Chunks(table, np.r_[0, per_row.cumsum()])


def _shared_prefixes(shared: np.ndarray, max_rows: int) -> tuple[np.ndarray, ...]:
    """Divide the rows into runs. Return each run's first row, its size and its prefix's length.

    A row joins the row before it unless either shares more with its other neighbour. So a system
    prompt that all rows have does not hide the longer prompt of a group.
    """
    rows, padded = np.arange(len(shared)), np.r_[0, 0, shared[1:], 0]
    link = padded[1:-1]
    joins = (link >= MIN_SHARED) & (link >= padded[:-2]) & (link >= padded[2:])
    place = rows - np.maximum.accumulate(np.where(joins, 0, rows))
    first_rows = np.flatnonzero(place % max_rows == 0)
    counts = np.diff(np.r_[first_rows, len(rows)])
    return first_rows, counts, np.where(counts > 1, padded[first_rows + 2], 0)


def _ceil_div(a: np.ndarray, b: np.ndarray | int) -> np.ndarray:
    return -(-a // b)
