"""Element-wise operations in plain torch. On a GPU each runs as its namesake in `kernels`."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor


def fused_on_gpu(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(plain)
    def dispatch(first: Tensor, *rest: Any) -> Tensor:
        if not first.is_cuda:
            return plain(first, *rest)
        from hybrid3d.kernels import elementwise as kernels  # only a GPU needs Triton

        return getattr(kernels, plain.__name__)(first, *rest)

    return dispatch


@fused_on_gpu
def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    """Rope on [rows, heads, size], by angles of shape [rows, size / 2]; sign -1 turns back."""
    first, second = x.float().chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None] * sign
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


@fused_on_gpu
def swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(x.dtype)


@fused_on_gpu
def swiglu_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    sigmoid = gate.sigmoid()
    by_gate = gradient * up * sigmoid * (1 + gate * (1 - sigmoid))
    return torch.cat([by_gate, gradient * gate * sigmoid], dim=-1).to(x.dtype)


@fused_on_gpu
def softmax_sums(logits: Tensor, scale: float) -> Tensor:
    """[3, rows], with z = scale × logits and e = exp(z − max z): max z, Σ e and Σ e·z."""
    z = logits.float() * scale
    peak = z.amax(dim=1)
    e = (z - peak[:, None]).exp_()
    return torch.stack([peak, e.sum(dim=1), (e * z).sum(dim=1)])


@fused_on_gpu
def logit_gradient(logits: Tensor, labels: Tensor, terms: Tensor, scale: float) -> Tensor:
    """The gradient by the logits, which it may overwrite. A label outside them matches none.

    `terms` is [4, rows]: logsumexp z, the mean of z, and the gradients by log-prob and by entropy.
    """
    normaliser, mean, by_log_prob, by_entropy = terms[:, :, None]
    z = logits.float() * scale
    gradient = (z - normaliser).exp_() * (by_entropy * (mean - z) - by_log_prob)
    gradient += by_log_prob * (torch.arange(z.shape[1]) == labels[:, None])
    return (gradient * scale).to(logits.dtype)


class AdamStep(NamedTuple):
    decay: float  # the factor on the weights
    first_share: float  # of the new gradient in each moment
    second_share: float
    rate: float  # with both bias corrections
    eps: float
    threshold: int  # added to the 16 bits that bf16 lacks, before they are cut off

    @classmethod
    def of(cls, update: int, lr: float, betas: Sequence[float], eps: float, decay: float) -> Self:
        """Rounding to the nearest would undo a decay by 0.999 every time, so the second moment
        could only grow. Thresholds in steps of the golden ratio have no bias, and need no state."""
        first, second = 1 - betas[0] ** update, (1 - betas[1] ** update) ** 0.5
        shares, threshold = (1 - betas[0], 1 - betas[1]), (update - 1) * 40503 % 2**16
        return cls(1 - lr * decay, *shares, lr * second / first, eps * second, threshold)


@fused_on_gpu
def adamw(
    weight: Tensor, gradient: Tensor, first: Tensor, second: Tensor, step: AdamStep
) -> Tensor:
    """An update in place, made in fp32. A moment in bf16 is then rounded."""
    chunks = (x.split(2**24) for x in (weight, gradient, first, second))
    for part, new, *moments in zip(*chunks, strict=True):
        mean = moments[0].float().lerp_(new, step.first_share)
        square = moments[1].float().lerp_(new.square(), step.second_share)
        part.mul_(step.decay).addcdiv_(mean, square.sqrt() + step.eps, value=-step.rate)
        for stored, exact in zip(moments, (mean, square), strict=True):
            if stored is not exact:
                exact.view(torch.int32).add_(step.threshold).bitwise_and_(-(2**16))
                stored.copy_(exact)
    return weight


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotate(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return rotate(gradient, *ctx.saved_tensors, -1.0), None, None


class SwiGlu(torch.autograd.Function):
    """On contiguous [rows, 2 × width]. Keeps only its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return swiglu(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return swiglu_gradient(*ctx.saved_tensors, gradient)
