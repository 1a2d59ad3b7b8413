"""Linear layers for a few rows, whose time is that of reading the weights.

A narrow layer has too few output tiles to occupy the GPU, so its inner dimension is split as well
(split-K). The result is then one partial sum per split, which the next kernel adds up.

A LoRA adapter takes one more launch, for its A. The layer's kernel multiplies by B at its end.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.card import current_card
from hybrid3d.kernels.decode import overlap
from hybrid3d.kernels.decode.low_rank import LowRank
from hybrid3d.kernels.decode.overlap import wait_for_previous_kernel

TILE_COLUMNS, TILE_DEPTH = 64, 64
MOST_STAGES = {False: 12, True: 4}  # of the loop's pipeline, by whether the layer is gated
NARROW_SPLITS = 8  # of the product with an A. Each of the layer's programs must add them up.
_GELU_SCALE = tl.constexpr(math.sqrt(8 / math.pi))


@triton.jit
def products(
    inputs, used, weights, up_offset, start, end, DEPTH: tl.constexpr, GATED: tl.constexpr
):
    """Multiply rows of weights by the `used` rows of inputs, over the range from `start` to `end`.

    Return the product, and that of the weights which lie `up_offset` further on, if `GATED`.
    They are transposed, since Hopper's tensor cores need 64 rows but only 8 columns.
    """
    total = tl.zeros([weights.shape[0], inputs.shape[0]], tl.float32)
    up = tl.zeros_like(total)
    for offset in range(start, end, DEPTH):
        inner = (offset + tl.arange(0, DEPTH))[None, :]
        inside = inner < end
        x = tl.load(inputs[:, None] + inner, inside & used[:, None], 0).T
        total = tl.dot(tl.load(weights[:, None] + inner, inside, 0), x, total)
        if GATED:
            up = tl.dot(tl.load(weights[:, None] + up_offset + inner, inside, 0), x, up)
    return total, up


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x, weight, bias, narrow, b, out, rows, width, depth, span, scale,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr,
    GELU: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, split = tl.arange(0, ROWS), tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    start = split * span
    end = tl.minimum(start + span, depth)
    weight_row = tl.minimum(column, width - 1).to(tl.int64)
    weights = weight + weight_row * depth
    up_offset = tl.cast(width, tl.int64) * depth
    wait_for_previous_kernel(PDL)
    total, up = products(x + row * depth, row < rows, weights, up_offset, start, end, DEPTH, GATED)
    if RANK:
        for first in tl.range(0, tl.where(split == 0, RANK, 0), DEPTH, num_stages=1):
            ranks = (first + tl.arange(0, DEPTH))[None, :]
            used = (ranks < RANK) & (row[:, None] < rows)
            sums = load_sum(narrow + row[:, None] * RANK + ranks, used, rows * RANK, SPLITS)
            scaled = (sums * scale).to(b.dtype.element_ty).T
            of_b = b + weight_row[:, None] * RANK + ranks
            total = tl.dot(tl.load(of_b, ranks < RANK, 0), scaled, total)
            if GATED:
                up = tl.dot(tl.load(of_b + width * RANK, ranks < RANK, 0), scaled, up)
    if GELU:  # its approximation with tanh, written with a sigmoid
        total = total * tl.sigmoid((total + 0.044715 * total * total * total) * _GELU_SCALE) * up
    elif GATED:
        total = total * tl.sigmoid(total) * up
    if bias is not None:
        total += tl.load(bias + column, (column < width) & (split == 0), 0)[:, None]
    targets = out + (split * rows + row[None, :]) * width + column[:, None]
    tl.store(targets, total, (row[None, :] < rows) & (column[:, None] < width))


def _stages(tile_rows: int, gated: bool, itemsize: int) -> int:
    """Return the depth of the loop's pipeline. Each stage holds its tiles in shared memory."""
    weight_tiles = 2 if gated else 1
    stage_bytes = (weight_tiles * TILE_COLUMNS + tile_rows) * TILE_DEPTH * itemsize
    return min(MOST_STAGES[gated], current_card().shared_bytes // stage_bytes)


def _launch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    adapter: LowRank | None,
    out: Tensor,
    span: int,
    gelu: bool = False,
) -> Tensor:
    splits, rows, width = out.shape
    gated = len(weight) > width
    tile_rows = max(16, triton.next_power_of_2(rows))
    stages = _stages(tile_rows, gated, x.itemsize)
    narrow = b = None
    scale = 0.0
    narrow_splits = rank = 0
    if adapter:
        a, b, scale = adapter
        narrow = _split_product(x, a, None, None, NARROW_SPLITS)
        narrow_splits, _, rank = narrow.shape
    _linear_kernel[triton.cdiv(width, TILE_COLUMNS), splits](
        x, weight, bias, narrow, b, out, rows, width, x.shape[1], span, scale, tile_rows,
        TILE_COLUMNS, TILE_DEPTH, gated, gelu, rank, narrow_splits,
        num_stages=stages, **overlap.options(x),
    )  # fmt: skip
    return out


def _split_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, adapter: LowRank | None, most_splits: int
) -> Tensor:
    width, depth = weight.shape
    span = triton.cdiv(depth, most_splits * TILE_DEPTH) * TILE_DEPTH
    out = x.new_empty(triton.cdiv(depth, span), len(x), width, dtype=torch.float32)
    return _launch(x, weight, bias, adapter, out, span)


def split_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, adapter: LowRank | None = None
) -> Tensor:
    """Return fp32 partial sums, [splits, rows, width], that add up to the layer's output."""
    tiles = triton.cdiv(len(weight), TILE_COLUMNS)
    splits = max(1, current_card().sms // tiles)  # a program to an SM
    return _split_product(x, weight, bias, adapter, splits)


def gated_linear(
    x: Tensor, weight: Tensor, adapter: LowRank | None = None, gelu: bool = False
) -> Tensor:
    """Return SwiGLU or GeGLU of the layer's output, where the weight has the gate's rows first."""
    out = x.new_empty(1, len(x), len(weight) // 2)
    return _launch(x, weight, None, adapter, out, x.shape[1], gelu)[0]


@triton.jit
def load_sum(pointers, mask, stride, SPLITS: tl.constexpr):
    """Load partial sums that lie `stride` apart, and add them up in fp32."""
    total = tl.load(pointers, mask, 0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(pointers + split * stride, mask, 0).to(tl.float32)
    return total
