"""The small parts of a transformer layer that hybrid3d puts into megatron-core's layer spec."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn

from hybrid3d.kernels.attention import Attention
from hybrid3d.kernels.swiglu import SwiGlu
from hybrid3d.models.rope import RopeConfig


@dataclass(kw_only=True)
class PackedRow(PackedSeqParams):
    """Describes a packed micro-batch to attention and routers. Megatron passes it to each layer."""

    qkv_format: str = "thd"
    runs: Attention
    cos_sin: dict[RopeConfig, tuple[Tensor, Tensor]]
    routing: dict[int, Tensor]  # the experts to replay for this rank's tokens, by expert layer
    ulysses_group: Any = None  # the CP ranks; Megatron would act on its own field, `cp_group`


def new_weight(config: Any, *shape: int) -> Any:
    device = torch.cuda.current_device()
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))


class RMSNorm(nn.Module):
    """An RMSNorm that supports sequence parallelism without needing Transformer Engine."""

    def __init__(
        self, config: Any, hidden_size: int, eps: float, zero_centered: bool | None = None
    ) -> None:
        super().__init__()
        self.eps, self.weight = eps, new_weight(config, hidden_size)
        default = config.layernorm_zero_centered_gamma
        self.zero_centered = default if zero_centered is None else zero_centered
        # Each TP rank sees a part of the tokens, so Megatron must sum this weight's gradients.
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        if not self.zero_centered:
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
        normed = F.rms_norm(x, self.weight.shape, None, self.eps)
        return torch.addcmul(normed, normed, self.weight)  # In bf16, 1 + weight would lose bits.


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
