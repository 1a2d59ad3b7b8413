"""An AdamW step whose moments may be stored in bf16.

Rounding a bf16 moment to the nearest value would undo a decay of 0.999 at every step, so the
second moment could only grow. Instead, an offset is added to the 16 bits that bf16 lacks before
they are truncated. The offset advances by the golden ratio of its range at each update, which is
unbiased like stochastic rounding but needs no random state.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.dispatch import by_device


class AdamStep(NamedTuple):
    """The scalars of one update. `step_size` and `eps` include Adam's bias corrections."""

    decay: float  # The weights are multiplied by this.
    one_minus_beta1: float
    one_minus_beta2: float
    step_size: float
    eps: float
    rounding_offset: int

    @classmethod
    def of(cls, update: int, lr: float, betas: Sequence[float], eps: float, decay: float) -> Self:
        """Compute the scalars of update number `update`, counting from 1."""
        first, second = 1 - betas[0] ** update, (1 - betas[1] ** update) ** 0.5
        one_minus_betas, offset = (1 - betas[0], 1 - betas[1]), (update - 1) * 40503 % 2**16
        return cls(1 - lr * decay, *one_minus_betas, lr * second / first, eps * second, offset)


def adamw_torch(
    weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamStep
) -> Tensor:
    """Update a flat weight and its moments in place. The arithmetic is in fp32."""
    chunks = (x.split(2**24) for x in (weight, grad, exp_avg, exp_avg_sq))
    for w, g, *moments in zip(*chunks, strict=True):
        m = moments[0].float().lerp_(g, step.one_minus_beta1)
        v = moments[1].float().lerp_(g.square(), step.one_minus_beta2)
        w.mul_(step.decay).addcdiv_(m, v.sqrt() + step.eps, value=-step.step_size)
        for stored, exact in zip(moments, (m, v), strict=True):
            if stored is not exact:
                exact.view(torch.int32).add_(step.rounding_offset).bitwise_and_(-(2**16))
                stored.copy_(exact)
    return weight


@triton.jit
def _store_moment(pointers, value, mask, rounding_offset):
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = (value.to(tl.int32, bitcast=True) + rounding_offset) >> 16
        value = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, value, mask=mask)


@triton.jit(do_not_specialize=["rounding_offset"])
def _adamw_kernel(
    weight, grad, exp_avg, exp_avg_sq, size,
    decay, one_minus_beta1, one_minus_beta2, step_size, eps, rounding_offset, BLOCK: tl.constexpr,
):  # fmt: skip
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    w, g = tl.load(weight + offsets, mask), tl.load(grad + offsets, mask)
    m = tl.load(exp_avg + offsets, mask).to(tl.float32)
    v = tl.load(exp_avg_sq + offsets, mask).to(tl.float32)
    m += one_minus_beta1 * (g - m)
    v += one_minus_beta2 * (g * g - v)
    tl.store(weight + offsets, w * decay - step_size * m / (tl.sqrt(v) + eps), mask)
    _store_moment(exp_avg + offsets, m, mask, rounding_offset)
    _store_moment(exp_avg_sq + offsets, v, mask, rounding_offset)


def adamw_triton(
    weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamStep
) -> Tensor:
    size = weight.numel()
    _adamw_kernel[(triton.cdiv(size, 1024),)](weight, grad, exp_avg, exp_avg_sq, size, *step, 1024)
    return weight


adamw = by_device(cpu=adamw_torch, gpu=adamw_triton)
