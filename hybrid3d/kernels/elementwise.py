"""Triton kernels for the element-wise work of training. `ops` holds their plain definitions."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes carry none.

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.ops import AdamStep


@triton.jit
def _rotate(
    x, out, cos, sin, row_stride, head_stride, heads, half, sign,
    HEADS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    inside = (head < heads) & (column < half)
    c = tl.load(cos + row * half + column, mask=column < half)
    s = tl.load(sin + row * half + column, mask=column < half) * sign
    source = x + row * row_stride + head * head_stride + column
    first = tl.load(source, mask=inside).to(tl.float32)
    second = tl.load(source + half, mask=inside).to(tl.float32)
    target = out + (row * heads + head) * 2 * half + column
    tl.store(target, first * c - second * s, mask=inside)
    tl.store(target + half, second * c + first * s, mask=inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    x = x if x.stride(2) == 1 else x.contiguous()
    rows, heads, half = x.shape[0], x.shape[1], x.shape[2] // 2
    out = x.new_empty(x.shape)
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(half)
    _rotate[(rows,)](x, out, cos, sin, x.stride(0), x.stride(1), heads, half, sign, *blocks)
    return out


@triton.jit
def _swiglu(x, out, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, place = column < width, row * 2 * width + column
    gate = tl.load(x + place, mask=inside).to(tl.float32)
    up = tl.load(x + place + width, mask=inside).to(tl.float32)
    tl.store(out + row * width + column, gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit
def _swiglu_gradient(x, gradient, out, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, place = column < width, row * 2 * width + column
    gate = tl.load(x + place, mask=inside).to(tl.float32)
    up = tl.load(x + place + width, mask=inside).to(tl.float32)
    outer = tl.load(gradient + row * width + column, mask=inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(out + place, outer * up * sigmoid * (1 + gate * (1 - sigmoid)), mask=inside)
    tl.store(out + place + width, outer * gate * sigmoid, mask=inside)


def swiglu(x: Tensor) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(rows, width)
    _swiglu[(rows, triton.cdiv(width, 1024))](x, out, width, 1024)
    return out


def swiglu_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    rows, width = gradient.shape
    out = torch.empty_like(x)
    _swiglu_gradient[(rows, triton.cdiv(width, 1024))](x, gradient.contiguous(), out, width, 1024)
    return out


@triton.jit(do_not_specialize=["rows"])
def _softmax_sums(logits, out, rows, stride, words, scale, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peak = -1e30
    total, weighted = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < words:
        column = start + tl.arange(0, BLOCK)
        z = tl.load(logits + row * stride + column, mask=column < words).to(tl.float32) * scale
        z = tl.where(column < words, z, -1e30)
        higher = tl.maximum(peak, tl.max(z))
        shrink, e = tl.exp(peak - higher), tl.exp(z - higher)
        total, weighted = total * shrink + e, weighted * shrink + e * z
        peak = higher
        start += BLOCK
    tl.store(out + row, peak)
    tl.store(out + rows + row, tl.sum(total))
    tl.store(out + 2 * rows + row, tl.sum(weighted))


def softmax_sums(logits: Tensor, scale: float) -> Tensor:
    rows, words = logits.shape
    out = logits.new_empty(3, rows, dtype=torch.float32)
    _softmax_sums[(rows,)](logits, out, rows, logits.stride(0), words, scale, 4096, num_warps=8)
    return out


@triton.jit(do_not_specialize=["rows"])
def _logit_gradient(logits, labels, terms, rows, stride, words, scale, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    normaliser, mean = tl.load(terms + row), tl.load(terms + rows + row)
    by_log_prob, by_entropy = tl.load(terms + 2 * rows + row), tl.load(terms + 3 * rows + row)
    place = logits + row * stride + column
    z = tl.load(place, mask=column < words).to(tl.float32) * scale
    gradient = tl.exp(z - normaliser) * (by_entropy * (mean - z) - by_log_prob)
    gradient += tl.where(column == tl.load(labels + row), by_log_prob, 0.0)
    tl.store(place, gradient * scale, mask=column < words)


def logit_gradient(logits: Tensor, labels: Tensor, terms: Tensor, scale: float) -> Tensor:
    rows, words = logits.shape
    _logit_gradient[(rows, triton.cdiv(words, 4096))](
        logits, labels, terms.contiguous(), rows, logits.stride(0), words, scale, 4096, num_warps=8
    )
    return logits


@triton.jit
def _store_moment(place, value, inside, threshold):
    if place.dtype.element_ty == tl.bfloat16:
        bits = (value.to(tl.int32, bitcast=True) + threshold) >> 16
        value = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(place, value, mask=inside)


@triton.jit(do_not_specialize=["threshold"])
def _adamw(
    weights, gradients, firsts, seconds, size,
    decay, first_share, second_share, rate, eps, threshold, BLOCK: tl.constexpr,
):  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = place < size
    weight, gradient = tl.load(weights + place, inside), tl.load(gradients + place, inside)
    mean = tl.load(firsts + place, inside).to(tl.float32)
    square = tl.load(seconds + place, inside).to(tl.float32)
    mean += first_share * (gradient - mean)
    square += second_share * (gradient * gradient - square)
    tl.store(weights + place, weight * decay - rate * mean / (tl.sqrt(square) + eps), inside)
    _store_moment(firsts + place, mean, inside, threshold)
    _store_moment(seconds + place, square, inside, threshold)


def adamw(
    weight: Tensor, gradient: Tensor, first: Tensor, second: Tensor, step: AdamStep
) -> Tensor:
    size = weight.numel()
    _adamw[(triton.cdiv(size, 1024),)](weight, gradient, first, second, size, *step, 1024)
    return weight
