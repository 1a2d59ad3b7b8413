"""RMSNorm for training. One pass over the tokens gives the input's and the weight's gradients."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.card import current_card
from hybrid3d.kernels.dispatch import by_device

TILE_ELEMENTS = 2048  # A program takes narrow rows, such as heads, several at a time.
BACKWARD_PROGRAMS_PER_SM = 4  # Each sums the weight's gradient over its own rows.


@triton.jit
def _tile(tile, rows, width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    row, column = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)
    return row * width + column[None, :], (row < rows) & (column[None, :] < width)


@triton.jit
def _scale(weight, width, WIDTH: tl.constexpr, OFFSET: tl.constexpr):
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(weight + column, column < width, 0).to(tl.float32) + OFFSET


@triton.jit(do_not_specialize=["rows"])
def _norm_fwd_kernel(
    X, weight, out, rows, width, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    offsets, mask = _tile(tl.program_id(0), rows, width, ROWS, WIDTH)
    x = tl.load(X + offsets, mask, 0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps)
    tl.store(out + offsets, x * rstd * _scale(weight, width, WIDTH, OFFSET), mask)


@triton.jit(do_not_specialize=["rows"])
def _norm_bwd_kernel(
    X, weight, DOUT, DRESIDUAL, DX, DWEIGHT, rows, width, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    scale, dweight = _scale(weight, width, WIDTH, OFFSET), tl.zeros([ROWS, WIDTH], tl.float32)
    tile = tl.program_id(0)
    while tile < tl.cdiv(rows, ROWS):
        offsets, mask = _tile(tile, rows, width, ROWS, WIDTH)
        x = tl.load(X + offsets, mask, 0).to(tl.float32)
        dout = tl.load(DOUT + offsets, mask, 0).to(tl.float32)
        dx = tl.zeros([ROWS, WIDTH], tl.float32)
        if DRESIDUAL is not None:
            dx = tl.load(DRESIDUAL + offsets, mask, 0).to(tl.float32)
        rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps)
        along = tl.sum(x * dout * scale, 1, keep_dims=True) * rstd * rstd / width
        tl.store(DX + offsets, dx + (dout * scale - x * along) * rstd, mask)
        dweight += dout * x * rstd
        tile += tl.num_programs(0)
    column = tl.arange(0, WIDTH)
    tl.store(DWEIGHT + tl.program_id(0) * width + column, tl.sum(dweight, 0), column < width)


def _launch_arguments(x: Tensor, eps: float, zero_centered: bool) -> tuple[int, dict[str, Any]]:
    """Return the number of tiles, and the keywords that both kernels take."""
    width = x.shape[-1]
    rows, padded = x.numel() // width, triton.next_power_of_2(width)
    together = max(1, TILE_ELEMENTS // padded)
    sizes = {"rows": rows, "width": width, "ROWS": together, "WIDTH": padded}
    options = {
        "eps": eps,
        "OFFSET": int(zero_centered),
        "num_warps": min(16, max(4, padded // 512)),
    }
    return triton.cdiv(rows, together), sizes | options


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, eps: float, zero_centered: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.tiles, ctx.keywords = _launch_arguments(x, eps, zero_centered)
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        out = torch.empty_like(x)
        _norm_fwd_kernel[(ctx.tiles,)](x, weight, out, **ctx.keywords)
        return out, x

    @staticmethod
    def backward(
        ctx: Any, dout: Tensor, dresidual: Tensor | None
    ) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        programs = min(ctx.tiles, BACKWARD_PROGRAMS_PER_SM * current_card().sms)
        dx, sums = torch.empty_like(x), x.new_empty(programs, len(weight), dtype=torch.float32)
        dresidual = None if dresidual is None else dresidual.contiguous()
        _norm_bwd_kernel[(programs,)](
            x, weight, dout.contiguous(), dresidual, dx, sums, **ctx.keywords
        )
        return dx, sums.sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None, None, None


def rms_norm_triton(
    x: Tensor, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    return _RmsNorm.apply(x.contiguous(), weight, eps, zero_centered)


def rms_norm_torch(
    x: Tensor, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    """Return the normed last dimension, and `x` for use as a residual.

    On a GPU, that residual's gradient is added within the norm's own backward pass.
    """
    scale = weight.float() + zero_centered  # In bf16, 1 + weight would lose bits.
    return F.rms_norm(x.float(), weight.shape, scale, eps).to(x.dtype), x


rms_norm = by_device(cpu=rms_norm_torch, gpu=rms_norm_triton)
