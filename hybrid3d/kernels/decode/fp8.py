"""Describes how one layer's keys and values are stored in an FP8 cache.

FP8 keeps three bits of each number, so a key's error comes from its largest channels. Three steps
shrink its effect and leave attention's result as it was. The keys' mean is subtracted, which shifts
all of a query's scores alike. Each channel is scaled up in the keys and down in the queries, until
both have about the same size in it. Then both are multiplied by a Hadamard matrix, which spreads a
large channel over all of them and keeps their products.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hybrid3d.kernels.rope import rotate_torch

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# Later tokens may be this many times as large as those that set a scale. FP8's exponent has room.
HEADROOM = 16
# A channel's size counts this much of its head's average, as a few tokens may understate it.
AVERAGE_SHARE = 0.02


class Fp8Format(NamedTuple):
    """Holds tensors that are changed in place, as CUDA graphs read them."""

    key_mean: Tensor  # [KV heads, head_dim], in fp32
    balance: Tensor  # the same; keys are multiplied by it, and queries divided
    hadamard: Tensor  # [head_dim, head_dim], of 1 and -1, in the model's dtype
    key_scale: Tensor  # A stored number times its scale is the value.
    value_scale: Tensor

    def mixed(self, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Return queries and keys, each [tokens, heads, head_dim], as the cache needs them."""
        by_group = queries.unflatten(1, (len(self.balance), -1)) / self.balance[:, None]
        queries = by_group.flatten(1, 2).to(queries.dtype)
        centered = ((keys - self.key_mean) * self.balance).to(keys.dtype)
        return queries @ (self.hadamard / len(self.hadamard)), centered @ self.hadamard

    def fit_channels(self, queries: Tensor, keys: Tensor, centers: bool) -> None:
        """Set the keys' mean, if it may be subtracted, and the balance."""

        def relative(squares: Tensor) -> Tensor:
            return squares / squares.mean(1, keepdim=True).clamp(min=1e-30) + AVERAGE_SHARE

        if centers:
            self.key_mean.copy_(keys.mean(0))
        of_queries = queries.unflatten(1, (len(self.balance), -1)).square().mean((0, 2))
        of_keys = (keys - self.key_mean).square().mean(0)
        self.balance.copy_((relative(of_queries) / relative(of_keys)) ** 0.25)

    def mixed_in_fp32(self, keys: Tensor) -> Tensor:
        """Balance and mix keys as they are given, without subtracting the mean."""
        return keys * self.balance @ self.hadamard.float()

    def make_exact(self, key: Tensor) -> None:
        """Move the mean a little, so that FP8 holds this key, [KV heads, head_dim], exactly."""
        hadamard = self.hadamard.float()
        mixed = self.mixed_in_fp32(key - self.key_mean)
        error = mixed - to_fp8(mixed, self.key_scale).float() * self.key_scale
        self.key_mean.add_(error @ hadamard / len(hadamard) / self.balance)


def at_later_positions(x: Tensor, frequencies: Tensor, reach: int) -> Tensor:
    """Move queries or keys by up to `reach` positions, so that prompts can stand for responses."""
    angles = torch.linspace(0, reach, len(x), device=x.device)[:, None] * frequencies
    rotary, rest = x.float().tensor_split([2 * len(frequencies)], dim=2)
    return torch.cat([rotate_torch(rotary, angles.cos(), angles.sin(), 1), rest], dim=2)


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
