"""Rotary position embedding (RoPE), which pairs each head's first half with its second half."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.dispatch import by_device


def rotate_torch(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    """Rotate [tokens, heads, head_dim] by angles of shape [tokens, head_dim / 2].

    A `sign` of -1 applies the inverse rotation, which is also the backward pass.
    """
    first, second = x.float().chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None] * sign
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


@triton.jit
def _rotate_kernel(
    x, out, cos, sin, token_stride, head_stride, heads, half, sign,
    HEADS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    mask = (head < heads) & (column < half)
    c = tl.load(cos + token * half + column, mask=column < half)
    s = tl.load(sin + token * half + column, mask=column < half) * sign
    source = x + token * token_stride + head * head_stride + column
    first = tl.load(source, mask=mask).to(tl.float32)
    second = tl.load(source + half, mask=mask).to(tl.float32)
    target = out + (token * heads + head) * 2 * half + column
    tl.store(target, first * c - second * s, mask=mask)
    tl.store(target + half, second * c + first * s, mask=mask)


def rotate_triton(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    x = x if x.stride(2) == 1 else x.contiguous()
    tokens, heads, half = x.shape[0], x.shape[1], x.shape[2] // 2
    out = x.new_empty(x.shape)
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(half)
    _rotate_kernel[(tokens,)](
        x, out, cos, sin, x.stride(0), x.stride(1), heads, half, sign, *blocks
    )
    return out


rotate = by_device(cpu=rotate_torch, gpu=rotate_triton)


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotate(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
        return rotate(dout, *ctx.saved_tensors, -1.0), None, None
