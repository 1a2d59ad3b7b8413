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


def split_qkv_torch(
    qkv: Tensor, cos: Tensor, sin: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Return the rotated queries and keys, and the values, each as [tokens, heads, head_dim].

    `qkv` is Megatron's [tokens, KV heads, each one's query heads + 2, head_dim]. The layer's
    `bias` is added to it first.
    """
    if bias is not None:
        qkv = qkv + bias.view(qkv.shape[1:])
    q, k, v = qkv[:, :, :-2].flatten(1, 2), qkv[:, :, -2], qkv[:, :, -1]
    return rotate_torch(q, cos, sin, 1.0), rotate_torch(k, cos, sin, 1.0), v.clone()


def join_qkv_torch(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Undo `split_qkv`. This is also its backward pass."""
    q, k = rotate_torch(q, cos, sin, -1.0), rotate_torch(k, cos, sin, -1.0)
    return torch.cat([q.unflatten(1, [k.shape[1], -1]), k[:, :, None], v[:, :, None]], dim=2)


@triton.jit
def _qkv_kernel(
    qkv, q, k, v, cos, sin, bias, kv_heads, group, half,
    HEADS: tl.constexpr, HALF: tl.constexpr, JOIN: tl.constexpr,
):  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    kv_head, place = token * kv_heads + head // (group + 2), head % (group + 2)
    mask = (head < kv_heads * (group + 2)) & (column < half)
    c = tl.load(cos + token * half + column, mask=column < half)
    s = tl.load(sin + token * half + column, mask=column < half)
    joined = qkv + (kv_head * (group + 2) + place) * 2 * half + column
    as_query, as_kv = (kv_head * group + place) * 2 * half + column, kv_head * 2 * half + column
    is_q, is_v = place < group, place > group
    apart = tl.where(is_q, q + as_query, tl.where(is_v, v + as_kv, k + as_kv))
    if JOIN:
        source, target, s = apart, joined, -s
    else:
        source, target = joined, apart
    first = tl.load(source, mask=mask).to(tl.float32)
    second = tl.load(source + half, mask=mask).to(tl.float32)
    if bias is not None:
        first += tl.load(bias + head * 2 * half + column, mask=mask)
        second += tl.load(bias + head * 2 * half + half + column, mask=mask)
    tl.store(target, tl.where(is_v, first, first * c - second * s), mask=mask)
    tl.store(target + half, tl.where(is_v, second, second * c + first * s), mask=mask)


def _launch_qkv(
    qkv: Tensor, parts: list[Tensor], cos: Tensor, sin: Tensor, bias: Tensor | None, join: bool
) -> None:
    (tokens, kv_heads, heads_each, _), half = qkv.shape, cos.shape[1]
    _qkv_kernel[tokens, triton.cdiv(kv_heads * heads_each, 16)](
        qkv, *parts, cos, sin, bias, kv_heads, heads_each - 2, half,
        16, triton.next_power_of_2(half), join,
    )  # fmt: skip


def split_qkv_triton(
    qkv: Tensor, cos: Tensor, sin: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    tokens, kv_heads, heads_each, head_dim = qkv.shape
    counts = kv_heads * (heads_each - 2), kv_heads, kv_heads
    parts = [qkv.new_empty(tokens, heads, head_dim) for heads in counts]
    _launch_qkv(qkv.contiguous(), parts, cos, sin, bias, join=False)
    return tuple(parts)


def join_qkv_triton(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    tokens, kv_heads, head_dim = k.shape
    qkv = q.new_empty(tokens, kv_heads, q.shape[1] // kv_heads + 2, head_dim)
    _launch_qkv(qkv, [each.contiguous() for each in (q, k, v)], cos, sin, None, join=True)
    return qkv


split_qkv = by_device(cpu=split_qkv_torch, gpu=split_qkv_triton)
join_qkv = by_device(cpu=join_qkv_torch, gpu=join_qkv_triton)


class SplitWithRope(torch.autograd.Function):
    """Adds the QKV layer's bias to its output, splits that and applies RoPE, in one pass."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return split_qkv(qkv, cos, sin, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, Tensor | None]:
        dqkv = join_qkv(*gradients, *ctx.saved_tensors)
        dbias = dqkv.sum(0).flatten() if ctx.needs_input_grad[3] else None
        return dqkv, None, None, dbias
