"""The first linear layer of a dense MLP that TP does not split, which applies SwiGLU itself."""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor

from hybrid3d.kernels.gated_mlp import gate_and_up
from hybrid3d.kernels.swiglu import swiglu_bwd
from hybrid3d.training.layers.weight_gradients import weight_gradient


class _GateAndUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, has_backward: bool) -> Tensor:
        both, inner = gate_and_up(x, weight, keep=has_backward)
        ctx.save_for_backward(x, both)
        ctx.weight = weight  # A saved tensor may come back without Megatron's attributes.
        return inner

    @staticmethod
    def backward(ctx: Any, dinner: Tensor) -> tuple[Tensor, Tensor, None]:
        x, both = ctx.saved_tensors
        dboth = swiglu_bwd(both, dinner)
        return dboth @ ctx.weight, weight_gradient(ctx.weight, dboth, x), None


class GateAndUpLinear(ColumnParallelLinear):
    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        x = hidden.flatten(0, 1).contiguous()
        inner = _GateAndUp.apply(x, self.weight, torch.is_grad_enabled())
        return inner.unflatten(0, hidden.shape[:2]), None
