"""Implements context parallelism as Ulysses does, by trading tokens for heads around attention.

Each CP rank holds one run of a micro-batch's tokens. For attention it gets all of the tokens for
some of the heads, so the kernels see whole packed rows, with their shared prompts.
"""

from math import gcd
from typing import Any, NamedTuple

import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from hybrid3d.kernels.attention import Attention, attend
from hybrid3d.training.packing import MicroBatch


class HeadExchange(NamedTuple):
    """Shares out a layer's heads over the CP ranks, keeping each with the head that it shares.

    Several `heads` have one of the `shared_heads` in common, as queries have keys and values. If CP
    does not divide the shared heads, each is copied, and its own heads are split among the copies.
    Heads of zeros fill up what does not split evenly. Tensors are [tokens, heads, ...].
    """

    group: Any
    heads: int
    shared_heads: int

    @property
    def _copies(self) -> int:
        return self.group.size() // gcd(self.shared_heads, self.group.size())

    def _by_rank(self, x: Tensor, shared: bool) -> Tensor:
        """Return `x` as [tokens, CP ranks, each rank's heads, ...]."""
        if shared and self._copies > 1:
            x = x.repeat_interleave(self._copies, dim=1)
        elif not shared and (padding := -(self.heads // self.shared_heads) % self._copies):
            x = x.unflatten(1, (self.shared_heads, -1))
            x = F.pad(x, (0, 0) * (x.dim() - 3) + (0, padding)).flatten(1, 2)
        return x.unflatten(1, (self.group.size(), -1))

    def own_heads(self, weight: Tensor, shared: bool = False) -> Tensor:
        """Return this rank's part of a parameter of the shape [heads, ...]."""
        return self._by_rank(weight[None], shared)[0, self.group.rank()] if self.group else weight

    def to_heads(self, x: Tensor, shared: bool = False) -> Tensor:
        """Trade all heads of this rank's tokens for this rank's heads of all tokens."""
        if not self.group:
            return x
        outgoing = self._by_rank(x, shared).transpose(0, 1).flatten(0, 1)
        return tensor_parallel.all_to_all(self.group, outgoing)

    def to_tokens(self, x: Tensor) -> Tensor:
        """Undo `to_heads` for a tensor that is not of the shared heads."""
        if not self.group:
            return x
        by_rank = tensor_parallel.all_to_all(self.group, x).unflatten(0, (self.group.size(), -1))
        padded = by_rank.transpose(0, 1).flatten(1, 2).unflatten(1, (self.shared_heads, -1))
        return padded[:, :, : self.heads // self.shared_heads].flatten(1, 2)


def attend_across(
    group: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    runs: Attention,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Do as `attend` does, for tokens that are split over the CP `group`."""
    exchange = HeadExchange(group, q.shape[1], k.shape[1])
    q, k, v = exchange.to_heads(q), exchange.to_heads(k, True), exchange.to_heads(v, True)
    sinks = None if sinks is None else exchange.own_heads(sinks)
    return exchange.to_tokens(attend(q, k, v, runs, scale, window, sinks))


def gather_outputs(group: Any, outputs: Tensor, batch: MicroBatch) -> Tensor:
    """Join the CP ranks' outputs, since a loss needs whole responses.

    Every rank then computes the same loss, and takes the gradient of its own tokens alone.
    """
    if batch.label_places is None or not len(batch.tokens):
        return outputs
    whole = outputs.new_zeros(len(outputs), len(batch.tokens))
    whole = whole.index_copy(1, batch.label_places, outputs)
    return tensor_parallel.reduce_from_tensor_model_parallel_region(whole, group)
