"""Adds a weight's gradient to Megatron's fp32 buffer within the product that makes it.

Otherwise each micro-batch would write the gradient in bf16, and add it in a pass of its own.
"""

from typing import Any

import torch
from torch import Tensor


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.is_cuda and total.dtype != left.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


def weight_gradient(weight: Any, dout: Tensor, x: Tensor) -> Tensor:
    """Return the gradient that autograd is to give to a linear layer's weight."""
    if not hasattr(weight, "main_grad"):  # FSDP keeps no such buffer.
        return dout.T @ x
    add_product(weight.main_grad, dout.T, x)
    weight.grad_added_to_main_grad = True
    return torch.empty_like(weight)  # Megatron's hook expects one, and drops it unread.
