"""Holds a burst's tokens on the device: what each pass is fed, and what is kept of its draws.

A draw's noise depends only on its request's seed and its position. So if a draft equals the token
that was drawn for its place, the row that was fed the draft has drawn what the next pass would
have, and verifying is a comparison. Neither the distribution nor the log-probs need a correction.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hybrid3d.kernels.decode import ngrams
from hybrid3d.kernels.decode import step as kernels
from hybrid3d.kernels.decode.ngrams import CONTEXT, Spans


class Sampled(NamedTuple):
    """Holds a burst's result. The first `counts` of each request's tokens and log-probs count."""

    tokens: Tensor
    log_probs: Tensor
    counts: Tensor


class BurstTokens(Protocol):
    def feed(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Write the next pass's tokens and lengths, and return its positions.

        A request that has sampled a stop token gets the length 0, and so attends to nothing.
        """

    def keep(self, drawn: Tensor, log_probs: Tensor) -> None:
        """Take what the pass has drawn, as [rows, 1]."""

    def result(self) -> Sampled: ...


class PlainTokens:
    """Gives each request one token a pass. One that has stopped repeats its stop token."""

    def __init__(self, last: Tensor, positions: Tensor, stop_ids: Tensor, passes: int) -> None:
        """`last` has each request's last token, as [requests, 1], and `positions` its position."""
        self._last = last
        self._stop_ids = stop_ids
        self._positions = positions + torch.arange(passes, device=last.device)[:, None]
        self._lengths = (self._positions + 1).int()
        self._tokens: list[Tensor] = []
        self._log_probs: list[Tensor] = []

    def feed(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        index = len(self._tokens)
        self._going = (self._last != self._stop_ids).all(1, keepdim=True)
        torch.mul(self._lengths[index], self._going[:, 0], out=lengths)
        tokens.copy_(self._last[:, 0])
        return self._positions[index]

    def keep(self, drawn: Tensor, log_probs: Tensor) -> None:
        self._last = torch.where(self._going, drawn, self._last)
        self._tokens.append(self._last)
        self._log_probs.append(log_probs)

    def result(self) -> Sampled:
        counts = self._lengths.new_full([len(self._last)], len(self._tokens))
        return Sampled(torch.cat(self._tokens, 1), torch.cat(self._log_probs, 1), counts)


class LookupTable:
    """Holds the hash table that drafts come from, and the time of its latest entry."""

    def __init__(self, device: torch.device) -> None:
        self._entries = torch.zeros(2**ngrams.SLOT_BITS, dtype=torch.int64, device=device)
        self._time = 1

    def learn(self, texts: Tensor, spans: Spans, longest: int) -> None:
        if self._time + longest >= ngrams.MAX_TIME:
            self._entries.zero_()
            self._time = 1
        kernels.learn(self._entries, texts, spans, longest, self._time)
        self._time += longest

    def draft(self, texts: Tensor, scopes: Tensor, ends: Tensor, count: int) -> None:
        kernels.draft(self._entries, texts, scopes, ends, count)

    def run_each_kernel(self) -> None:
        """Run the kernels on an empty span, for them to be compiled."""
        texts = self._entries.new_zeros(1, CONTEXT + 1, dtype=torch.int32)
        zero = self._entries.new_zeros(1)
        self.learn(texts, Spans(zero, zero, zero, zero), 1)
        self.draft(texts, zero, zero + CONTEXT, 1)


def joined_texts(texts: list[tuple[int, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Put texts with their scopes into one row. Return it, and the fields of their `Spans`."""
    lengths = np.array([len(ids) for _, ids in texts])
    ends = lengths.cumsum()
    scopes = [scope for scope, _ in texts]
    row = np.concatenate([ids for _, ids in texts], dtype=np.int32)
    return row[None], np.stack([np.zeros_like(ends), scopes, ends - lengths, ends])


class DraftedTokens:
    """Feeds each request its last token and drafts, and keeps its draws up to the first miss."""

    def __init__(
        self,
        suffixes: Tensor,
        positions: Tensor,
        stop_ids: Tensor,
        passes: int,
        width: int,
        table: LookupTable,
        scopes: Tensor,
    ) -> None:
        """`suffixes` has each request's last `CONTEXT` tokens, and `positions` the last one's."""
        requests, device = len(suffixes), suffixes.device
        self._table = table
        self._scopes = scopes
        self._stop_ids = stop_ids
        self._rows = torch.arange(requests, device=device)
        self._columns = torch.arange(width, device=device)
        self._texts = suffixes.new_zeros(requests, CONTEXT + passes * width)
        self._texts[:, :CONTEXT] = suffixes
        self._log_probs = torch.zeros(self._texts.shape, device=device)
        self._ends = torch.full([requests], CONTEXT, device=device)
        self._first_positions = positions[:, None] - (CONTEXT - 1)  # those of the texts' starts

    def feed(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        self._table.draft(self._texts, self._scopes, self._ends, len(self._columns) - 1)
        self._places = (self._ends - 1)[:, None] + self._columns
        self._fed = self._texts.gather(1, self._places)
        self._not_stop = (self._fed[:, :, None] != self._stop_ids).all(2)
        positions = self._first_positions + self._places
        tokens.copy_(self._fed.flatten())
        lengths.copy_(((positions + 1) * self._not_stop[:, :1]).flatten())
        return positions.flatten()

    def keep(self, drawn: Tensor, log_probs: Tensor) -> None:
        drawn = drawn.view_as(self._fed).to(self._texts.dtype)
        # A row counts if it, and each row before it, was fed the right token, and no stop token.
        right = self._not_stop
        right[:, 1:] &= self._fed[:, 1:] == drawn[:, :-1]
        ends = self._ends + right.cumprod(1).sum(1)
        self._texts.scatter_(1, self._places + 1, drawn)
        self._log_probs.scatter_(1, self._places + 1, log_probs.view_as(drawn))
        spans = Spans(self._rows, self._scopes, self._ends, ends)
        self._table.learn(self._texts, spans, len(self._columns))
        self._ends = ends

    def result(self) -> Sampled:
        tokens = self._texts[:, CONTEXT:].long()
        log_probs = self._log_probs[:, CONTEXT:].contiguous()
        return Sampled(tokens, log_probs, (self._ends - CONTEXT).int())
