"""Describes how one layer's keys and values are stored in an FP8 cache.

FP8 keeps three bits of each number, so a key's error comes from its largest channels. Two steps
shrink those and leave attention's result as it was. The keys' mean is subtracted, which shifts all
of a query's scores alike. Then keys and queries are multiplied by a Hadamard matrix, which spreads
a large channel over all of them and keeps their products.
"""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# Later tokens may be this many times as large as those that set a scale. FP8's exponent has room.
HEADROOM = 16


class Fp8Format(NamedTuple):
    """Holds tensors that are changed in place, as CUDA graphs read them."""

    key_mean: Tensor  # [KV heads, head_dim], in fp32
    hadamard: Tensor  # [head_dim, head_dim], of 1 and -1, in the model's dtype
    key_scale: Tensor  # A stored number times its scale is the value.
    value_scale: Tensor

    def mixed(self, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Return queries and keys, each [tokens, heads, head_dim], as the cache needs them."""
        centered = (keys - self.key_mean).to(keys.dtype)
        return queries @ (self.hadamard / len(self.hadamard)), centered @ self.hadamard


def hadamard_matrix(size: int) -> Tensor:
    """Return Sylvester's matrix, whose top left quarter is that of half the size."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


def scale_for(values: Tensor) -> Tensor:
    """Return a scale with which FP8 holds these values, and others that are somewhat larger."""
    return values.abs().max().float().clamp(min=1e-6) * HEADROOM / FP8_MAX


def to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    return (values / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)
