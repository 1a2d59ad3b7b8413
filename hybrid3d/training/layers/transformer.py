"""The parts of a transformer layer that hybrid3d puts into megatron-core's layer spec."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor, nn

from hybrid3d.kernels.attention import Attention, attend
from hybrid3d.kernels.rope import Rope, SplitWithRope
from hybrid3d.kernels.swiglu import SwiGlu


@dataclass(kw_only=True)
class PackedRow(PackedSeqParams):
    """Describes a packed micro-batch to attention and routers. Megatron passes it to each layer."""

    qkv_format: str = "thd"
    runs: Attention
    cos: Tensor
    sin: Tensor
    routing: dict[int, Tensor]  # the experts to replay for this rank's tokens, by expert layer


def new_weight(config: Any, *shape: int) -> Any:
    device = torch.cuda.current_device()
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))


class RMSNorm(nn.Module):
    """An RMSNorm that supports sequence parallelism without needing Transformer Engine."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.weight = eps, new_weight(config, hidden_size)
        # Each TP rank sees a part of the tokens, so Megatron must sum this weight's gradients.
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class PackedAttention(nn.Module):
    """Applies RoPE, then causal attention to each packed sequence, on [tokens, heads, head_dim]."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, _: None, *, packed_seq_params: PackedRow, **__: Any
    ) -> Tensor:
        row = packed_seq_params
        return attend(Rope.apply(q, row.cos, row.sin), Rope.apply(k, row.cos, row.sin), v, row.runs)


class PackedSelfAttention(SelfAttention):
    """Megatron's attention layer, with one kernel in place of its copies and RoPE where it can."""

    def forward(self, hidden_states: Tensor, **options: Any) -> Any:
        if self.config.qk_layernorm or self.config.num_query_groups < self.world_size:
            return super().forward(hidden_states, **options)
        row, (qkv, _) = options["packed_seq_params"], self.linear_qkv(hidden_states)
        by_head = qkv.view(len(qkv), self.num_query_groups_per_partition, -1, self.key_hidden_size)
        q, k, v = SplitWithRope.apply(by_head, row.cos, row.sin)
        return self.linear_proj(attend(q, k, v, row.runs).reshape(len(qkv), 1, -1))


class GatedActivation(nn.Module):
    """Applies SwiGLU. Megatron's fused version needs torch.compile, which slows every start."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return SwiGlu.apply(gate_and_up.flatten(0, 1))[:, None]
