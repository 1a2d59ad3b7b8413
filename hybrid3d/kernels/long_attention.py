"""Causal attention on the long sequences of a packed micro-batch, through cuDNN.

These are torch's own operators behind SDPA. Calling them directly lets the backward pass pad its
inputs again, where autograd would keep the padded copies of every layer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# On shorter sequences, cuDNN saves too little to repay building its kernel for each length.
LEAST_QUERIES = 7680
LENGTHS_PER_DOUBLING = 16  # cuDNN builds a kernel for each length, so lengths are rounded up.


class LongSequence(NamedTuple):
    """Locates one long sequence in a packed micro-batch, as two slices of its tokens.

    `shared` is a shared prompt, which supplies only keys and values. `own` has the queries too.
    """

    shared: slice
    own: slice

    @property
    def first_query(self) -> int:
        return self.shared.stop - self.shared.start

    @property
    def length(self) -> int:
        return self.first_query + self.own.stop - self.own.start

    @property
    def suits_cudnn(self) -> bool:
        """Whether the sequence has enough queries for cuDNN to be faster than the Triton kernels.

        Its shared prompt must also be short, as cuDNN wastes work on dummy queries for it.
        """
        return self.length - self.first_query >= max(LEAST_QUERIES, 2 * self.first_query)

    def padded(self, x: Tensor, is_key: bool) -> Tensor:
        """Return this sequence's tokens of `x`, padded, as [1, heads, length, head_dim].

        `x` is [tokens, heads, head_dim]. The shared prompt's positions are zero unless `is_key`.
        """
        step = max(1, 2 ** (self.length.bit_length() - 1) // LENGTHS_PER_DOUBLING)
        own, padding = x[self.own], -self.length % step
        if self.first_query or padding:
            own = x.new_empty(self.length + padding, *x.shape[1:])
            own[: self.first_query] = x[self.shared] if is_key else 0
            own[self.first_query : self.length] = x[self.own]
            own[self.length :] = 0
        return own[None].transpose(1, 2)

    def unpadded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Split a padded tensor into the shared prompt's tokens and the sequence's own.

        `x` is [1, heads, length, head_dim], and both results are [tokens, heads, head_dim].
        """
        tokens = x[0].transpose(0, 1)
        return tokens[: self.first_query], tokens[self.first_query : self.length]


def forward(
    sequence: LongSequence, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float
) -> list[Any]:
    """Compute one sequence's attention into `out`, and return cuDNN's state for `backward`."""
    inputs = sequence.padded(q, False), sequence.padded(k, True), sequence.padded(v, True)
    result, lse, *sizes, seed, offset, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *inputs, None, True, is_causal=True, scale=scale
    )
    out[sequence.own] = sequence.unpadded(result)[1]
    return [lse, seed, offset, None, *sizes]


def backward(
    sequence: LongSequence,
    saved: list[Any],
    inputs: Sequence[Tensor],
    gradients: Sequence[Tensor],
    scale: float,
) -> None:
    """Set the sequence's part of dq, and add to dk and dv. `inputs` are dout, q, k, v and out."""
    padded = map(sequence.padded, inputs, [False, False, True, True, False])
    of_q, *of_keys = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *padded, *saved, 0.0, True, scale=scale
    )
    dq, *dkv = gradients
    dq[sequence.own] = sequence.unpadded(of_q)[1]
    for total, (shared, own) in zip(dkv, map(sequence.unpadded, of_keys), strict=True):
        total[sequence.shared].add_(shared)
        total[sequence.own].add_(own)
