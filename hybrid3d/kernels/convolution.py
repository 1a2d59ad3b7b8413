"""Gated DeltaNet's short convolution over a packed prefix tree, with its SiLU and its L2 norm.

A table names the rows that each token reads. So the kernels take a projection's output in place,
and a response reads the end of a shared prompt without a copy of it.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, assignment"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.dispatch import by_device

L2_EPS = 1e-6
TILE_ROWS = 8  # A program takes this many rows of one head at a time.
TILES_PER_SUM = 16  # A program sums the filters' gradient over this many tiles.
_L2_EPS = tl.constexpr(L2_EPS)


class Windows(NamedTuple):
    """Says which rows each token's convolution reads, and which tokens read each row."""

    rows: Tensor  # [tokens, taps], with the token's own row last, and -1 before a sequence's start
    readers: Tensor  # places in the flattened `rows`, sorted by the row that they name
    reader_starts: Tensor  # [tokens + 1]: where each row's readers start


@triton.jit
def _tile(tile, tokens, ROWS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Return a tile's tokens, its head's channels, and which of its elements exist."""
    token = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, PADDED)[None, :]
    return token, tl.program_id(1) * SIZE + column, (token < tokens)[:, None] & (column < SIZE)


@triton.jit
def _filtered(
    X, row_stride, head_stride, filters, windows, token, tokens, channel, inside,
    TAPS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Return a tile's convolution before SiLU, and what each tap has read."""
    of_head = X + tl.program_id(1) * (head_stride - SIZE) + channel
    of_filters = tl.broadcast_to(filters + channel, inside.shape)  # or Triton converts layouts
    total = tl.zeros(inside.shape, tl.float32)
    inputs = ()
    for tap in tl.static_range(TAPS):
        row = tl.load(windows + token * TAPS + tap, token < tokens, -1).to(tl.int64)[:, None]
        x = tl.load(of_head + row * row_stride, inside & (row >= 0), 0).to(tl.float32)
        total += x * tl.load(of_filters + tap * WIDTH, inside, 0).to(tl.float32)
        inputs += (x,)
    return total, inputs


@triton.jit(do_not_specialize=["tokens"])
def _convolve_fwd_kernel(
    X, row_stride, head_stride, filters, windows, out, tokens, NORM: tl.constexpr,
    TAPS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr,
):  # fmt: skip
    token, channel, inside = _tile(tl.program_id(0), tokens, ROWS, SIZE, PADDED)
    total, _ = _filtered(
        X, row_stride, head_stride, filters, windows, token, tokens, channel, inside,
        TAPS, WIDTH, SIZE,
    )  # fmt: skip
    y = total * tl.sigmoid(total)
    if NORM:
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + _L2_EPS)
    tl.store(out + token[:, None] * WIDTH + channel, y, inside)


@triton.jit(do_not_specialize=["tokens"])
def _activation_bwd_kernel(
    X, row_stride, head_stride, filters, windows, DOUT, DTOTAL, DFILTERS, tokens,
    NORM: tl.constexpr, TILES: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Write the gradient before SiLU, and this program's part of the filters' gradient."""
    sums = (tl.zeros([ROWS, PADDED], tl.float32),) * TAPS
    for step in range(TILES):
        token, channel, inside = _tile(tl.program_id(0) * TILES + step, tokens, ROWS, SIZE, PADDED)
        total, inputs = _filtered(
            X, row_stride, head_stride, filters, windows, token, tokens, channel, inside,
            TAPS, WIDTH, SIZE,
        )  # fmt: skip
        offsets = token[:, None] * WIDTH + channel
        dy = tl.load(DOUT + offsets, inside, 0).to(tl.float32)
        gate = tl.sigmoid(total)
        y = total * gate
        if NORM:
            scale = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + _L2_EPS)
            dy = (dy - y * tl.sum(y * dy, 1, keep_dims=True) * scale * scale) * scale
        dtotal = dy * (gate + y * (1 - gate))
        tl.store(DTOTAL + offsets, dtotal, inside)
        updated = ()
        for tap in tl.static_range(TAPS):
            updated += (sums[tap] + dtotal * inputs[tap],)
        sums = updated
    column = tl.arange(0, PADDED)
    own = DFILTERS + tl.program_id(0) * TAPS * WIDTH + tl.program_id(1) * SIZE + column
    for tap in tl.static_range(TAPS):
        tl.store(own + tap * WIDTH, tl.sum(sums[tap], 0), column < SIZE)


@triton.jit(do_not_specialize=["tokens"])
def _input_bwd_kernel(
    DTOTAL, filters, readers, reader_starts, DX, tokens,
    TAPS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr,
):  # fmt: skip
    row, channel, inside = _tile(tl.program_id(0), tokens, ROWS, SIZE, PADDED)
    start = tl.load(reader_starts + row, row < tokens, 0)
    count = tl.load(reader_starts + row + 1, row < tokens, 0) - start
    dx = tl.zeros([ROWS, PADDED], tl.float32)
    for first in range(0, tl.max(count), TAPS):  # Only a row before a fork has more readers.
        for offset in tl.static_range(TAPS):
            is_read = first + offset < count
            place = tl.load(readers + start + first + offset, is_read, 0)[:, None]
            used = inside & is_read[:, None]
            token = (place // TAPS).to(tl.int64)
            dtotal = tl.load(DTOTAL + token * WIDTH + channel, used, 0)
            weight = tl.load(filters + place % TAPS * WIDTH + channel, used, 0)
            dx += dtotal.to(tl.float32) * weight.to(tl.float32)
    tl.store(DX + row[:, None] * WIDTH + channel, dx, inside)


def _sizes(x: Tensor, windows: Windows) -> tuple[int, ...]:
    """Return the last arguments of each kernel."""
    _, heads, size = x.shape
    return windows.rows.shape[1], TILE_ROWS, heads * size, size, triton.next_power_of_2(size)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, by_tap: Tensor, windows: Windows, normalise: bool) -> Tensor:
        ctx.save_for_backward(x, by_tap)
        ctx.windows = windows
        ctx.normalise = normalise
        tokens, heads, _ = x.shape
        out = x.new_empty(x.shape)
        _convolve_fwd_kernel[triton.cdiv(tokens, TILE_ROWS), heads](
            x, *x.stride()[:2], by_tap, windows.rows, out, tokens, normalise, *_sizes(x, windows)
        )
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, by_tap = ctx.saved_tensors
        windows = ctx.windows
        tokens, heads, _ = x.shape
        tiles = triton.cdiv(tokens, TILE_ROWS)
        dtotal = x.new_empty(x.shape)
        sums = x.new_empty(triton.cdiv(tiles, TILES_PER_SUM), *by_tap.shape, dtype=torch.float32)
        _activation_bwd_kernel[len(sums), heads](
            x, *x.stride()[:2], by_tap, windows.rows, dout.contiguous(), dtotal, sums, tokens,
            ctx.normalise, TILES_PER_SUM, *_sizes(x, windows),
        )  # fmt: skip
        dx = torch.empty_like(dtotal)
        _input_bwd_kernel[tiles, heads](
            dtotal, by_tap, windows.readers, windows.reader_starts, dx, tokens, *_sizes(x, windows)
        )
        return dx, sums.sum(0).to(by_tap.dtype), None, None


def convolve_triton(x: Tensor, filters: Tensor, windows: Windows, normalise: bool) -> Tensor:
    assert x.stride(2) == 1
    return _Convolve.apply(x, filters[:, 0].T.contiguous(), windows, normalise)


def unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + L2_EPS)


def convolve_torch(x: Tensor, filters: Tensor, windows: Windows, normalise: bool) -> Tensor:
    """Convolve [tokens, heads, size] with [channels, 1, taps], and apply SiLU.

    With `normalise`, each head is then scaled to a length of 1.
    """
    padded = F.pad(x.flatten(1).float(), (0, 0, 1, 0))
    taps = zip(windows.rows.T + 1, filters[:, 0].T, strict=True)
    total = torch.stack([padded.index_select(0, rows) * weight for rows, weight in taps]).sum(0)
    out = F.silu(total).view(x.shape)
    return (unit_length(out) if normalise else out).to(x.dtype)


convolve = by_device(cpu=convolve_torch, gpu=convolve_triton)
