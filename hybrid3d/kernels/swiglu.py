"""The SwiGLU activation, silu(gate) × up, on an input that has gate and up side by side."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.dispatch import by_device

CLAMP, SIGMOID_SCALE = 7.0, 1.702  # of gpt-oss's SwiGLU


def clamped_swiglu(x: Tensor) -> Tensor:
    """Apply gpt-oss's SwiGLU, whose input has gate and up in alternate columns."""
    gate, up = x.unflatten(-1, (x.shape[-1] // 2, 2)).unbind(-1)
    gate = gate.clamp(max=CLAMP)
    return (up.clamp(-CLAMP, CLAMP) + 1) * gate * torch.sigmoid(SIGMOID_SCALE * gate)


def swiglu_fwd_torch(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(x.dtype)


@triton.jit
def _swiglu_fwd_kernel(x, out, width, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, offsets = column < width, token * 2 * width + column
    gate = tl.load(x + offsets, mask=mask).to(tl.float32)
    up = tl.load(x + offsets + width, mask=mask).to(tl.float32)
    tl.store(out + token * width + column, gate * tl.sigmoid(gate) * up, mask=mask)


def swiglu_fwd_triton(x: Tensor) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(tokens, width)
    _swiglu_fwd_kernel[(tokens, triton.cdiv(width, 1024))](x, out, width, 1024)
    return out


def swiglu_bwd_torch(x: Tensor, dout: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    sigmoid = gate.sigmoid()
    dgate = dout * up * sigmoid * (1 + gate * (1 - sigmoid))
    return torch.cat([dgate, dout * gate * sigmoid], dim=-1).to(x.dtype)


@triton.jit
def _swiglu_bwd_kernel(x, dout, dx, width, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, offsets = column < width, token * 2 * width + column
    gate = tl.load(x + offsets, mask=mask).to(tl.float32)
    up = tl.load(x + offsets + width, mask=mask).to(tl.float32)
    grad = tl.load(dout + token * width + column, mask=mask).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(dx + offsets, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), mask=mask)
    tl.store(dx + offsets + width, grad * gate * sigmoid, mask=mask)


def swiglu_bwd_triton(x: Tensor, dout: Tensor) -> Tensor:
    tokens, width = dout.shape
    dx = torch.empty_like(x)
    _swiglu_bwd_kernel[(tokens, triton.cdiv(width, 1024))](x, dout.contiguous(), dx, width, 1024)
    return dx


swiglu_fwd = by_device(cpu=swiglu_fwd_torch, gpu=swiglu_fwd_triton)
swiglu_bwd = by_device(cpu=swiglu_bwd_torch, gpu=swiglu_bwd_triton)


class SwiGlu(torch.autograd.Function):
    """Apply SwiGLU to a contiguous [tokens, 2 × width]. Only the input is saved for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return swiglu_fwd(x)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Tensor:
        return swiglu_bwd(*ctx.saved_tensors, dout)
