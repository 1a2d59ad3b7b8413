"""The linear layers of a dense MLP that TP does not split, which apply its SwiGLU themselves.

They stay two modules, since Megatron waits for a weight's all-gather when its module is called.
"""

from typing import Any, NamedTuple

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from hybrid3d.kernels.gated_mlp import gate_and_up, gate_and_up_gradient
from hybrid3d.training.layers.weight_gradients import weight_gradient


class Activated(NamedTuple):
    """Holds the first layer's output, which only a pass with gradients keeps, and its SwiGLU."""

    both: Tensor | None
    inner: Tensor


class _GateAndUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, keep: bool) -> tuple[Tensor | None, Tensor]:
        both, inner = gate_and_up(x, weight, keep)
        ctx.save_for_backward(x)
        ctx.weight = weight  # A saved tensor may come back without Megatron's attributes.
        ctx.mark_non_differentiable(inner)  # `_Down` takes the gradient through the SwiGLU.
        ctx.set_materialize_grads(False)
        return both, inner

    @staticmethod
    def backward(ctx: Any, dboth: Tensor, _: None) -> tuple[Tensor, Tensor, None]:
        (x,) = ctx.saved_tensors
        return dboth @ ctx.weight, weight_gradient(ctx.weight, dboth, x), None


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor | None, inner: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(both, inner)
        ctx.weight = weight
        return inner @ weight.T

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, Tensor]:
        both, inner = ctx.saved_tensors
        dout = dout.contiguous()
        dboth = gate_and_up_gradient(dout, ctx.weight, both)
        return dboth, None, weight_gradient(ctx.weight, dout, inner)


class GateAndUpLinear(ColumnParallelLinear):
    def forward(self, hidden: Tensor) -> tuple[Activated, None]:
        x = hidden.flatten(0, 1).contiguous()
        return Activated(*_GateAndUp.apply(x, self.weight, torch.is_grad_enabled())), None


class DownLinear(RowParallelLinear):
    def forward(self, activated: Activated) -> tuple[Tensor, None]:
        return _Down.apply(*activated, self.weight)[:, None], None
