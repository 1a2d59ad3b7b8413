"""The first product of a dense MLP, which applies SwiGLU to each tile before it stores the tile.

It rounds to bf16 at the same places as cuBLAS and a pass for SwiGLU do, and saves that pass.
A LoRA adapter's second product is a few more steps of the same loop, which saves another pass.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hybrid3d.kernels.card import current_card
from hybrid3d.kernels.swiglu import swiglu_fwd

TILE = 128  # rows, and columns of each of gate and up
DEPTH = 64  # of each product in a tile's loop
FEW_ROWS = 512  # Up to this many fill too few tiles.
MOST_HIDDEN = 5120  # The gain shrinks with the model's width, and wider ones have not been timed.
ALIGNMENT = 16  # of addresses in bytes, for Hopper's bulk copies, and of sizes


class Factors(NamedTuple):
    """Holds an adapter's output for some tokens, which is `narrow @ b.T`."""

    narrow: Tensor  # [tokens, rank], with the adapter's scale in it
    b: Tensor  # [2 × width, rank]


@triton.jit(do_not_specialize=["tokens"])
def _gate_and_up_kernel(
    x, weight, narrow, b, gates, ups, inner, tokens, width, hidden, rank,
    TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row_tiles = tl.cdiv(tokens, TILE)
    column_tiles = tl.cdiv(width, TILE)
    own_steps = tl.cdiv(hidden, DEPTH)
    # Each SM has one program, which loads a tile while it finishes another.
    tiles = row_tiles * column_tiles
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        # In this order, tiles that run together share much of their input.
        row_tile, column_tile = tl.swizzle2d(
            tile // column_tiles, tile % column_tiles, row_tiles, column_tiles, 16
        )
        row = row_tile * TILE
        column = column_tile * TILE
        total = tl.zeros([TILE, 2 * TILE], tl.float32)
        for step in range(own_steps + tl.cdiv(rank, DEPTH)):
            left, right, start = x, weight, step * DEPTH
            if narrow is not None:  # noqa: SIM102, as Triton decides this one when it compiles
                if step >= own_steps:
                    left, right, start = narrow, b, (step - own_steps) * DEPTH
            weights = right.load([0, column, start]).reshape(2 * TILE, DEPTH)
            total = tl.dot(left.load([row, start]), weights.T, total)
        gate, up = total.to(inner.dtype).reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        if gates is not None:
            gates.store([row, column], gate)
            ups.store([row, column], up)
        gate = gate.to(tl.float32)
        inner.store([row, column], (gate * tl.sigmoid(gate) * up).to(inner.dtype))


def _in_tiles(x: Tensor, *tile: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, list(tile))


def gate_and_up_triton(
    x: Tensor, weight: Tensor, keep: bool, adapter: Factors | None = None
) -> tuple[Tensor | None, Tensor]:
    tokens, hidden = x.shape
    width = len(weight) // 2
    inner = x.new_empty(tokens, width)
    both = gates = ups = None
    if keep:
        both = x.new_empty(tokens, 2 * width)
        gates = _in_tiles(both[:, :width], TILE, TILE)
        ups = _in_tiles(both[:, width:], TILE, TILE)
    weights = _in_tiles(weight.view(2, width, hidden), 2, TILE, DEPTH)
    narrow = b = None
    rank = 0
    if adapter:
        rank = adapter.b.shape[1]
        narrow = _in_tiles(adapter.narrow, TILE, DEPTH)
        b = _in_tiles(adapter.b.view(2, width, rank), 2, TILE, DEPTH)
    tiles = triton.cdiv(tokens, TILE) * triton.cdiv(width, TILE)
    _gate_and_up_kernel[(min(tiles, current_card().sms),)](
        _in_tiles(x, TILE, DEPTH), weights, narrow, b, gates, ups, _in_tiles(inner, TILE, TILE),
        tokens, width, hidden, rank, TILE, DEPTH, num_warps=8, num_stages=3,
    )  # fmt: skip
    return both, inner


def gate_and_up_cublas(
    x: Tensor, weight: Tensor, keep: bool, adapter: Factors | None = None
) -> tuple[Tensor | None, Tensor]:
    both = x @ weight.T
    if adapter:
        both.addmm_(adapter.narrow, adapter.b.T)
    return both if keep else None, swiglu_fwd(both)


def _kernel_is_faster(x: Tensor, weight: Tensor, adapter: Factors | None) -> bool:
    """Tell whether the kernel takes these inputs and is known to win. Only Hopper was timed."""
    if not (x.is_cuda and x.dtype == torch.bfloat16 and current_card().capability == (9, 0)):
        return False
    tokens, hidden = x.shape
    numbers = [x.data_ptr(), weight.data_ptr(), hidden, len(weight) // 2]
    if adapter:
        numbers += [adapter.b.data_ptr(), adapter.b.shape[1] * adapter.b.itemsize]
    is_aligned = not any(number % ALIGNMENT for number in numbers)
    return is_aligned and tokens > FEW_ROWS and hidden <= MOST_HIDDEN


def gate_and_up(
    x: Tensor, weight: Tensor, keep: bool, adapter: Factors | None = None
) -> tuple[Tensor | None, Tensor]:
    """Return the gates and ups side by side, if they are to be kept, and their SwiGLU.

    The inputs are contiguous, and the weight has the gate's rows first.
    """
    product = gate_and_up_triton if _kernel_is_faster(x, weight, adapter) else gate_and_up_cublas
    return product(x, weight, keep, adapter)
