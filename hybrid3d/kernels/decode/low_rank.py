"""A linear layer's LoRA adapter, in the form in which generation applies it."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class LowRank(NamedTuple):
    a: Tensor  # [rank, inputs]; the parts of a fused matrix have their ranks side by side
    b: Tensor  # [outputs, rank]
    scale: float


def add_adapter(output: Tensor, x: Tensor, adapter: LowRank | None) -> Tensor:
    """Add the adapter's output for `x` to its layer's, in place."""
    if adapter:
        narrow = F.linear(x, adapter.a).flatten(0, -2)
        output.view(len(narrow), -1).addmm_(narrow, adapter.b.T, alpha=adapter.scale)
    return output


def adapted_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, adapter: LowRank | None
) -> Tensor:
    return add_adapter(F.linear(x, weight, bias), x, adapter)
