"""Describes a packed micro-batch to layers that have a convolution and a recurrence."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hybrid3d.kernels.convolution import Windows
from hybrid3d.kernels.delta_rule import Prefixes, Sequences

Send = Callable[[np.ndarray | list[int]], Tensor]


class Recurrence(NamedTuple):
    windows: Windows
    runs: Sequences
    prefixes: Prefixes | None  # It is None if no run continues another.


def recurrence(keys: list[np.ndarray], runs: Sequences, taps: int, send: Send) -> Recurrence:
    """`keys` has the rows of each run of tokens, after those of all that comes before the run."""
    before = [each[each < start] for each, start in zip(keys, runs.ends, strict=False)]
    return Recurrence(_windows(before, runs.ends, taps, send), runs, _prefixes(before, send))


def _windows(before: list[np.ndarray], ends: list[int], taps: int, send: Send) -> Windows:
    rows = np.empty((ends[-1], taps), np.int32)
    for prefix, start, end in zip(before, ends, ends[1:], strict=False):
        path = np.concatenate([np.full(taps, -1), prefix[-taps:], np.arange(start, end)])
        windows = np.lib.stride_tricks.sliding_window_view(path, taps)
        rows[start:end] = windows[-(end - start) :]
    readers = np.argsort(rows, axis=None, kind="stable")
    reader_starts = np.bincount(rows.ravel() + 1).cumsum()  # The first bin has those of -1.
    return Windows(send(rows), send(readers), send(reader_starts))


def _prefixes(before: list[np.ndarray], send: Send) -> Prefixes | None:
    by_last_row = {prefix[-1]: prefix for prefix in before if len(prefix)}
    if not by_last_row:
        return None
    numbers = {row: number for number, row in enumerate(by_last_row, 1)}
    of_runs = [numbers[prefix[-1]] if len(prefix) else 0 for prefix in before]
    rows = np.concatenate(list(by_last_row.values()))
    ends = list(accumulate(map(len, by_last_row.values()), initial=0))
    return Prefixes(send(rows), Sequences(ends, send(ends)), send(of_runs))
