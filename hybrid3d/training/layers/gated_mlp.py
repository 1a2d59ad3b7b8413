"""The first linear layer of a dense MLP that TP does not split, which applies SwiGLU itself."""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor

from hybrid3d.kernels.gated_mlp import Factors, gate_and_up
from hybrid3d.kernels.swiglu import swiglu_bwd
from hybrid3d.training.layers.weight_gradients import weight_gradient


class _GateAndUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, has_backward: bool, *factors: Tensor
    ) -> Tensor:
        both, inner = gate_and_up(x, weight, has_backward, Factors(*factors) if factors else None)
        ctx.save_for_backward(x if weight.requires_grad else None, both, *factors)
        ctx.weight = weight  # A saved tensor may come back without Megatron's attributes.
        return inner

    @staticmethod
    def backward(ctx: Any, dinner: Tensor) -> tuple[Tensor | None, ...]:
        x, both, *factors = ctx.saved_tensors
        dboth = swiglu_bwd(both, dinner)
        dweight = None if x is None else weight_gradient(ctx.weight, dboth, x)
        gradients = dboth @ ctx.weight, dweight, None
        if not factors:
            return gradients
        narrow, b = factors
        return *gradients, dboth @ b, dboth.T @ narrow


class GateAndUpLinear(ColumnParallelLinear):
    def forward(self, hidden: Tensor, *factors: Tensor) -> tuple[Tensor, None]:
        """Return SwiGLU's output. An adapter passes its `Factors` too."""
        x = hidden.flatten(0, 1).contiguous()
        inner = _GateAndUp.apply(x, self.weight, torch.is_grad_enabled(), *factors)
        return inner.unflatten(0, hidden.shape[:2]), None
