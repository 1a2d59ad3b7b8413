"""Linear layers for a few rows, whose time is that of reading the weights.

A narrow layer has too few output tiles to occupy the GPU, so its inner dimension is split as well
(split-K). The result is then one partial sum per split, which the next kernel adds up.

With a LoRA adapter, a few more programs multiply by its A. A second kernel then multiplies by B,
which it has loaded while the first was running. With more rows than a tile has, cuBLAS does the
layer's own product, and these two kernels still serve the adapter.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.card import current_card
from hybrid3d.kernels.decode import overlap
from hybrid3d.kernels.decode.low_rank import LowRank
from hybrid3d.kernels.decode.overlap import wait_for_previous_kernel

TILE_COLUMNS = 64
MAX_SPLIT_ROWS = 64  # With more rows, cuBLAS's products are faster.
NARROW_SPLITS = 8  # of a product with an A alone
FEWEST_ROWS = 16  # that a product may have
DEEP, SHALLOW = 128, 64  # A tile of the fewest rows has room to be deep.
# The fastest stages of the loop's pipeline on an H100, by its depth and by whether it is gated.
MOST_STAGES = {(DEEP, False): 6, (DEEP, True): 3, (SHALLOW, False): 12, (SHALLOW, True): 4}
TILE_RANKS = 128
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


@triton.jit
def _activate(gate, up, GELU: tl.constexpr):
    argument = gate
    if GELU:  # its approximation with tanh, written with a sigmoid
        argument = (gate + 0.044715 * gate * gate * gate) * _GELU_SCALE
    return gate * tl.sigmoid(argument) * up


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x, weight, bias, a, out, narrow, rows, width, depth, span, rank,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr,
    GELU: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With an `a`, a gated layer is not activated yet, and each row's ups follow its gates."""
    tile, split = tl.program_id(0), tl.program_id(1)
    row = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    up_offset = tl.cast(width, tl.int64) * depth
    is_layer_tile = tile < tl.cdiv(width, COLUMNS)
    if a is not None:  # The last tiles multiply by A, and write `narrow`.
        weight = tl.where(is_layer_tile, weight, a)
        out = tl.where(is_layer_tile, out, narrow)
        up_offset = tl.where(is_layer_tile, up_offset, 0)
        tile -= tl.where(is_layer_tile, 0, tl.cdiv(width, COLUMNS))
        width = tl.where(is_layer_tile, width, rank)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    start = split * span
    end = tl.minimum(start + span, depth)
    weights = weight + tl.minimum(column, width - 1).to(tl.int64) * depth
    if bias is not None:
        biases = tl.load(bias + column, (column < width) & (split == 0) & is_layer_tile, 0)
    wait_for_previous_kernel(PDL)
    total, up = products(x + row * depth, row < rows, weights, up_offset, start, end, DEPTH, GATED)
    if bias is not None:
        total += biases[:, None]
    stride = width
    if GATED and a is not None:
        stride = tl.where(is_layer_tile, 2 * width, width)
    targets = out + (split * rows + row[None, :]) * stride + column[:, None]
    inside = (row[None, :] < rows) & (column[:, None] < width)
    if GATED and a is None:
        total = _activate(total, up, GELU)
    elif GATED:
        tl.store(targets + width, up, inside & is_layer_tile)
    tl.store(targets, total, inside)


@triton.jit(do_not_specialize=["rows"])
def _adapter_kernel(
    sums, narrow, b, out, rows, width, scale, RANK: tl.constexpr, RANKS: tl.constexpr,
    SPLITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GATED: tl.constexpr,
    GELU: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Write the first of `sums` plus the adapter's output, or else their activation."""
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    own_sums = sums + row[None, :] * (2 * width if GATED else width) + column[:, None]
    inside = (row[None, :] < rows) & (column[:, None] < width)
    for first in tl.static_range(0, RANK, RANKS):
        ranks = (first + tl.arange(0, RANKS))[None, :]
        of_b = b + tl.minimum(column, width - 1)[:, None] * RANK + ranks
        weights = tl.load(of_b, ranks < RANK, 0)
        if GATED:
            up_weights = tl.load(of_b + width * RANK, ranks < RANK, 0)
        if first == 0:
            wait_for_previous_kernel(PDL)
            total = tl.load(own_sums, inside, 0).to(tl.float32)
            if GATED:
                up = tl.load(own_sums + width, inside, 0).to(tl.float32)
        used = (ranks < RANK) & (row[:, None] < rows)
        products_with_a = load_sum(narrow + row[:, None] * RANK + ranks, used, rows * RANK, SPLITS)
        scaled = (products_with_a * scale).to(weights.dtype).T
        total = tl.dot(weights, scaled, total)
        if GATED:
            up = tl.dot(up_weights, scaled, up)
    if GATED:
        total = _activate(total, up, GELU)
    tl.store(out + row[None, :] * width + column[:, None], total, inside)


def _tile_rows(x: Tensor) -> int:
    return min(MAX_SPLIT_ROWS, max(FEWEST_ROWS, triton.next_power_of_2(len(x))))


def _tile_depth(x: Tensor) -> int:
    return DEEP if _tile_rows(x) == FEWEST_ROWS else SHALLOW


def _stages(x: Tensor, gated: bool) -> int:
    """Return the depth of the loop's pipeline. Each stage holds its tiles in shared memory."""
    weight_tiles = 2 if gated else 1
    stage_bytes = (weight_tiles * TILE_COLUMNS + _tile_rows(x)) * _tile_depth(x) * x.itemsize
    return min(MOST_STAGES[_tile_depth(x), gated], current_card().shared_bytes // stage_bytes)


def _tiles(width: int, a: Tensor | None) -> int:
    rank = 0 if a is None else len(a)
    return triton.cdiv(width, TILE_COLUMNS) + triton.cdiv(rank, TILE_COLUMNS)


def _add_adapter(sums: Tensor, narrow: Tensor, adapter: LowRank, out: Tensor, gelu: bool) -> None:
    """`out` is [rows, width], and `narrow` has the partial sums of the product with A."""
    splits, rows, rank = narrow.shape
    width = out.shape[1]
    ranks = min(TILE_RANKS, max(16, triton.next_power_of_2(rank)))
    _adapter_kernel[triton.cdiv(width, TILE_COLUMNS), triton.cdiv(rows, MAX_SPLIT_ROWS)](
        sums, narrow, adapter.b, out, rows, width, adapter.scale, rank, ranks, splits,
        _tile_rows(out), TILE_COLUMNS, len(adapter.b) > width, gelu, **overlap.options(out),
    )  # fmt: skip


def _launch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None,
    sums: Tensor,
    span: int,
    gated: bool = False,
    gelu: bool = False,
) -> Tensor:
    """Fill `sums`, and return the partial sums of the product with `a`, if there is one."""
    rows, depth = x.shape
    width = len(weight) // 2 if gated else len(weight)
    rank = 0 if a is None else len(a)
    narrow = x.new_empty(len(sums), rows, rank, dtype=torch.float32)
    _linear_kernel[_tiles(width, a), len(sums), triton.cdiv(rows, MAX_SPLIT_ROWS)](
        x, weight, bias, a, sums, narrow, rows, width, depth, span, rank,
        _tile_rows(x), TILE_COLUMNS, _tile_depth(x), gated, gelu,
        num_stages=_stages(x, gated), **overlap.options(x),
    )  # fmt: skip
    return narrow


def split_linears(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, most_splits: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the partial sums of a layer, and those of a narrow layer `a` with the same input."""
    width, depth = weight.shape
    most_splits = most_splits or max(1, current_card().sms // _tiles(width, a))  # one program an SM
    span = triton.cdiv(depth, most_splits * _tile_depth(x)) * _tile_depth(x)
    sums = x.new_empty(triton.cdiv(depth, span), len(x), width, dtype=torch.float32)
    return sums, _launch(x, weight, bias, a, sums, span)


def _beside_cublas(
    x: Tensor, weight: Tensor, bias: Tensor | None, adapter: LowRank, width: int, gelu: bool = False
) -> Tensor:
    sums = F.linear(x, weight, bias)
    narrow, _ = split_linears(x, adapter.a, None, None, NARROW_SPLITS)
    out = x.new_empty(len(x), width)
    _add_adapter(sums, narrow.sum(0, keepdim=True), adapter, out, gelu)
    return out


def uses_decode_kernels(x: Tensor, adapter: LowRank | None) -> bool:
    """Tell whether these kernels are to serve a layer. If not, torch's are faster."""
    return len(x) <= (overlap.MAX_PDL_ROWS if adapter else MAX_SPLIT_ROWS)


def split_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, adapter: LowRank | None = None
) -> Tensor:
    """Return partial sums, [splits, rows, width], that add up to the layer's output."""
    if not adapter:
        return split_linears(x, weight, bias, None)[0]
    if len(x) > MAX_SPLIT_ROWS:
        return _beside_cublas(x, weight, bias, adapter, len(weight))[None]
    sums, narrow = split_linears(x, weight, bias, adapter.a)
    _add_adapter(sums, narrow, adapter, sums[0], gelu=False)
    return sums


def gated_linear(
    x: Tensor, weight: Tensor, adapter: LowRank | None = None, gelu: bool = False
) -> Tensor:
    """Return SwiGLU or GeGLU of the layer's output, where the weight has the gate's rows first."""
    rows, depth = x.shape
    width = len(weight) // 2
    if adapter and rows > MAX_SPLIT_ROWS:
        return _beside_cublas(x, weight, None, adapter, width, gelu)
    out = x.new_empty(rows, width)
    if adapter:
        sums = x.new_empty(1, rows, len(weight), dtype=torch.float32)
        narrow = _launch(x, weight, None, adapter.a, sums, depth, True, gelu)
        _add_adapter(sums, narrow, adapter, out, gelu)
    else:
        _launch(x, weight, None, None, out[None], depth, True, gelu)
    return out


@triton.jit
def load_sum(pointers, mask, stride, SPLITS: tl.constexpr):
    """Load partial sums that lie `stride` apart, and add them up in fp32."""
    total = tl.load(pointers, mask, 0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(pointers + split * stride, mask, 0).to(tl.float32)
    return total
