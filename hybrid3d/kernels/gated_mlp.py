"""The two products of a dense MLP that are next to its SwiGLU, with the activation done in them.

As a pass of its own, SwiGLU takes an eighth of a narrow model's time. Here it is applied to each
tile of a product before the tile is stored. Both ways round to bf16 at the same places.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hybrid3d.kernels.card import current_card
from hybrid3d.kernels.swiglu import swiglu_bwd, swiglu_fwd, swiglu_gradients

ROWS = tl.constexpr(128)  # of a tile
DEPTH = tl.constexpr(64)  # of each product in its loop
PART = tl.constexpr(64)  # The backward kernel has registers to finish this many columns at a time.
LINE = tl.constexpr(64)  # the elements in a line of the L2 cache


class Tiling(NamedTuple):
    """Holds a kernel's launch parameters."""

    columns: int
    warps: int
    stages: int  # of the loop's pipeline
    persistent: bool  # Each SM then has one program, which loads a tile while it finishes another.
    most_hidden: int  # In a wider model, cuBLAS's faster product saves more than the pass costs.
    registers: int | None = None
    prefetch: bool = True


FORWARD = Tiling(128, 8, 3, True, 5120)
BACKWARD = Tiling(256, 8, 4, True, 0)


@triton.jit
def _corner(tile, tokens, width, COLUMNS: tl.constexpr):
    """Return a tile's first row and column. Tiles that run together share much of their input."""
    row_tiles = tl.cdiv(tokens, ROWS)
    column_tiles = tl.cdiv(width, COLUMNS)
    row, column = tl.swizzle2d(
        tile // column_tiles, tile % column_tiles, row_tiles, column_tiles, 16
    )
    return row * ROWS, column * COLUMNS


@triton.jit
def _halves(x):
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit(do_not_specialize=["tokens"])
def _gate_and_up_kernel(
    x, weight, gates, ups, inner, tokens, width, hidden,
    COLUMNS: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(tokens, ROWS) * tl.cdiv(width, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        row, column = _corner(tile, tokens, width, COLUMNS)
        total = tl.zeros([ROWS, 2 * COLUMNS], tl.float32)
        for start in range(0, hidden, DEPTH):
            weights = weight.load([0, column, start]).reshape(2 * COLUMNS, DEPTH)
            total = tl.dot(x.load([row, start]), weights.T, total)
        gate, up = _halves(total.to(inner.dtype))
        if gates is not None:
            gates.store([row, column], gate)
            ups.store([row, column], up)
        gate = gate.to(tl.float32)
        inner.store([row, column], (gate * tl.sigmoid(gate) * up).to(inner.dtype))


@triton.jit
def _gate_offsets(row, columns, tokens, width):
    rows = row.to(tl.int64) + tl.arange(0, ROWS)[:, None]
    inside = (rows < tokens) & (columns[None, :] < width)
    return rows * (2 * width) + columns[None, :], inside


@triton.jit
def _prefetch(pointers):
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def _store_gradients(dinner, both, dboth, row, column, tokens, width):
    if dinner.shape[1] > PART:
        left, right = _halves(dinner)
        _store_gradients(left, both, dboth, row, column, tokens, width)
        _store_gradients(right, both, dboth, row, column + left.shape[1], tokens, width)
    else:
        offsets, inside = _gate_offsets(row, column + tl.arange(0, PART), tokens, width)
        gate = tl.load(both + offsets, inside)
        up = tl.load(both + offsets + width, inside)
        dgate, dup = swiglu_gradients(gate, up, dinner)
        tl.store(dboth + offsets, dgate, inside)
        tl.store(dboth + offsets + width, dup, inside)


@triton.jit(do_not_specialize=["tokens"])
def _gate_and_up_gradient_kernel(
    dout, weight, both, dboth, tokens, width, hidden,
    COLUMNS: tl.constexpr, PERSISTENT: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(tokens, ROWS) * tl.cdiv(width, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        row, column = _corner(tile, tokens, width, COLUMNS)
        if PREFETCH:  # The gates and ups then arrive while the product is made.
            lines = column + LINE * tl.arange(0, COLUMNS // LINE)
            offsets, inside = _gate_offsets(row, lines, tokens, width)
            _prefetch(both + tl.where(inside, offsets, 0))
            _prefetch(both + tl.where(inside, offsets + width, 0))
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, hidden, DEPTH):
            total = tl.dot(dout.load([row, start]), weight.load([start, column]), total)
        _store_gradients(total.to(dout.dtype), both, dboth, row, column, tokens, width)


def _in_tiles(x: Tensor, *tile: Any) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [int(size) for size in tile])


def _launch(kernel: Any, tiling: Tiling, x: Tensor, width: int, *tensors: Any, **more: Any) -> None:
    tokens, hidden = x.shape
    programs = triton.cdiv(tokens, ROWS.value) * triton.cdiv(width, tiling.columns)
    if tiling.persistent:
        programs = min(programs, current_card().sms)
    kernel[(programs,)](
        _in_tiles(x, ROWS, DEPTH), *tensors, tokens, width, hidden, tiling.columns,
        tiling.persistent, num_warps=tiling.warps, num_stages=tiling.stages,
        maxnreg=tiling.registers, **more,
    )  # fmt: skip


def gate_and_up_triton(x: Tensor, weight: Tensor, keep: bool) -> tuple[Tensor | None, Tensor]:
    width = len(weight) // 2
    tile = ROWS, FORWARD.columns
    inner = x.new_empty(len(x), width)
    both = gates = ups = None
    if keep:
        both = x.new_empty(len(x), 2 * width)
        gates = _in_tiles(both[:, :width], *tile)
        ups = _in_tiles(both[:, width:], *tile)
    weights = _in_tiles(weight.view(2, width, -1), 2, FORWARD.columns, DEPTH)
    _launch(_gate_and_up_kernel, FORWARD, x, width, weights, gates, ups, _in_tiles(inner, *tile))
    return both, inner


def gate_and_up_gradient_triton(dout: Tensor, weight: Tensor, both: Tensor) -> Tensor:
    dboth = torch.empty_like(both)
    tensors = _in_tiles(weight, DEPTH, BACKWARD.columns), both, dboth
    kernel = _gate_and_up_gradient_kernel
    _launch(
        kernel,
        BACKWARD,
        dout,
        weight.shape[1],
        *tensors,
        PREFETCH=dout.is_cuda and BACKWARD.prefetch,
    )
    return dboth


def _is_faster(tiling: Tiling, x: Tensor, width: int) -> bool:
    """Tell whether a kernel is known to beat cuBLAS and a pass. Only Hopper has been measured."""
    if not (x.is_cuda and x.dtype == torch.bfloat16 and current_card().capability == (9, 0)):
        return False
    hidden = x.shape[1]
    return len(x) > 512 and hidden <= tiling.most_hidden and hidden % 16 == width % 16 == 0


def gate_and_up(x: Tensor, weight: Tensor, keep: bool) -> tuple[Tensor | None, Tensor]:
    """Return the gates and ups side by side, if they are to be kept, and their SwiGLU."""
    if _is_faster(FORWARD, x, len(weight) // 2):
        return gate_and_up_triton(x, weight, keep)
    both = x @ weight.T
    return both if keep else None, swiglu_fwd(both)


def gate_and_up_gradient(dout: Tensor, weight: Tensor, both: Tensor) -> Tensor:
    """Return the gradient of the gates and ups, from that of the down projection's output."""
    if _is_faster(BACKWARD, dout, weight.shape[1]):
        return gate_and_up_gradient_triton(dout, weight, both)
    return swiglu_bwd(both, dout @ weight)
