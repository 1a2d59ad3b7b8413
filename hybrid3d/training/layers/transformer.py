"""The parts of a transformer layer that hybrid3d puts into megatron-core's layer spec."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from hybrid3d.kernels.ops import Rope, SwiGlu
from hybrid3d.training.packing import Attention


@dataclass(kw_only=True)
class PackedRow(PackedSeqParams):
    """What attention needs to know of a micro-batch; Megatron hands it to every layer."""

    qkv_format: str = "thd"
    runs: Attention
    cos: Tensor
    sin: Tensor
    routing: Tensor | None  # of this rank's rows


def new_weight(config: Any, *shape: int) -> Any:
    device = torch.cuda.current_device()
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))


class RMSNorm(nn.Module):
    """megatron-core's own refuses sequence parallelism without Transformer Engine."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.weight = eps, new_weight(config, hidden_size)
        # Each TP rank sees a part of the tokens; this has Megatron sum their gradients.
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class PackedAttention(nn.Module):
    """Rope, then causal attention within each run of a packed row. Takes [rows, heads, size]."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, _: None, *, packed_seq_params: PackedRow, **__: Any
    ) -> Tensor:
        row = packed_seq_params
        return attend(Rope.apply(q, row.cos, row.sin), Rope.apply(k, row.cos, row.sin), v, row.runs)


def attend(q: Tensor, k: Tensor, v: Tensor, runs: Attention, scale: float | None = None) -> Any:
    if q.is_cuda:
        from hybrid3d.kernels import attention  # only a GPU needs Triton

        if attention.suits(q):
            return attention.TiledAttention.apply(q, k, v, runs, scale or q.shape[2] ** -0.5)
    if runs.key_rows is not None:
        k, v = k.index_select(0, runs.key_rows), v.index_select(0, runs.key_rows)
    if q.is_cuda and q.dtype != torch.float32:
        sizes = runs.cu_seqlens_q, runs.cu_seqlens_k, runs.max_seqlen_q, runs.max_seqlen_k
        return varlen_attn(q, k, v, *sizes, scale=scale, window_size=(-1, 0))
    queries, keys = ([b - a for a, b in pairwise(e)] for e in (runs.query_ends, runs.key_ends))
    each = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    return torch.cat([_attend(*run, scale) for run in each])


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    visible = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    output = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


class GatedActivation(nn.Module):
    """SwiGLU. Megatron's fused one needs torch.compile, which slows every start."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return SwiGlu.apply(gate_and_up.flatten(0, 1))[:, None]
