"""The small parts of a transformer layer that hybrid3d puts into megatron-core's layer spec."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn

from hybrid3d.kernels.attention import Attention
from hybrid3d.kernels.rms_norm import rms_norm
from hybrid3d.kernels.swiglu import SwiGlu
from hybrid3d.models.rope import RopeConfig
from hybrid3d.training.packed_recurrence import Recurrence


class DeepStack(NamedTuple):
    """Holds what is added to the image rows of the first layers' outputs."""

    rows: Tensor
    features: Tensor  # [rows, layers, hidden]


@dataclass(kw_only=True)
class PackedRow(PackedSeqParams):
    """Describes a packed micro-batch to attention and routers. Megatron passes it to each layer."""

    qkv_format: str = "thd"
    runs: Attention
    recurrence: Recurrence | None
    cos_sin: dict[RopeConfig, tuple[Tensor, Tensor]]
    routing: dict[int, Tensor]  # the experts to replay for this rank's tokens, by expert layer
    ulysses_group: Any = None  # the CP ranks; Megatron would act on its own field, `cp_group`
    deepstack: DeepStack | None = None


def new_weight(config: Any, *shape: int) -> Any:
    device = torch.cuda.current_device()
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))


def new_replicated_weight(config: Any, *shape: int) -> Any:
    """Return a weight that every TP rank has whole, and applies to its own tokens or heads.

    Under sequence parallelism, Megatron then sums its gradients over those ranks.
    """
    weight = new_weight(config, *shape)
    weight.sequence_parallel = config.sequence_parallel
    return weight


class RMSNorm(nn.Module):
    """An RMSNorm that supports sequence parallelism without needing Transformer Engine."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.weight = eps, new_replicated_weight(config, hidden_size)
        self.zero_centered = config.layernorm_zero_centered_gamma

    def forward(self, x: Tensor, with_residual: bool = False) -> Any:
        normed, residual = rms_norm(x, self.weight, self.eps, self.zero_centered)
        return (normed, residual) if with_residual else normed


class SwiGluActivation(nn.Module):
    """Applies SwiGLU. Megatron's fused version needs torch.compile, which slows every start."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return SwiGlu.apply(gate_and_up.flatten(0, 1))[:, None]


class GeGluActivation(nn.Module):
    """Applies GeGLU, with the tanh approximation of GELU."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return F.gelu(gate, approximate="tanh") * up
