"""Adds a layer's output to the residual stream, and applies RMSNorm to the sum."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.decode import overlap
from hybrid3d.kernels.decode.linear import load_sum
from hybrid3d.kernels.decode.overlap import wait_for_previous_kernel


@triton.jit
def _add_and_norm_kernel(
    sums, residual, weight, post_weight, out, width, eps,
    SPLITS: tl.constexpr, WIDTH: tl.constexpr, OFFSET: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, WIDTH)
    offsets, mask = tl.program_id(0) * width + column, column < width
    scale = tl.load(weight + column, mask).to(tl.float32) + OFFSET
    wait_for_previous_kernel(PDL)
    x = load_sum(sums + offsets, mask, tl.num_programs(0) * width, SPLITS)
    if post_weight is not None:
        post_scale = tl.load(post_weight + column, mask, 0).to(tl.float32) + OFFSET
        x *= tl.rsqrt(tl.sum(x * x) / width + eps) * post_scale
    x = (x + tl.load(residual + offsets, mask, 0)).to(residual.dtype.element_ty)
    tl.store(residual + offsets, x, mask)
    x = x.to(tl.float32)
    tl.store(out + offsets, x * tl.rsqrt(tl.sum(x * x) / width + eps) * scale, mask)


def add_and_norm(
    sums: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    zero_centered: bool = False,
    post_weight: Tensor | None = None,
) -> Tensor:
    """Add partial sums, [splits, rows, width], to `residual` in place, and return its RMSNorm.

    With `post_weight`, their total goes through a norm of its own before it is added.
    """
    (splits, rows, width), out = sums.shape, torch.empty_like(residual)
    _add_and_norm_kernel[(rows,)](
        sums, residual, weight, post_weight, out, width, eps, splits,
        triton.next_power_of_2(width), int(zero_centered), num_warps=8, **overlap.options(out),
    )  # fmt: skip
    return out
