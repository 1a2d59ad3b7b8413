"""Adds a weight's gradient to Megatron's fp32 buffer within the product that makes it.

Otherwise each micro-batch would write the gradient in bf16, and add it in a pass of its own.
"""

import torch
from torch import Tensor


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.is_cuda and total.dtype != left.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
