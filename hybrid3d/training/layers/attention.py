"""Implements grouped-query attention over packed sequences, on Megatron's linear layers."""

from copy import copy
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from hybrid3d.kernels.rope import Rope, SplitWithRope
from hybrid3d.models.attention import AttentionConfig
from hybrid3d.training.layers.context_parallel import attend_across
from hybrid3d.training.layers.transformer import PackedRow, RMSNorm, new_weight


class PackedSelfAttention(SelfAttention):
    """Keeps the parameters of Megatron's attention layer, and replaces its forward pass."""

    def __init__(self, config: Any, attention: AttentionConfig, **options: Any) -> None:
        config = copy(config)  # In the shared one, add_bias_linear is the MLP's.
        config.add_bias_linear = attention.output_bias
        super().__init__(config, **options)
        self.attention, self.tp = attention, self.pg_collection.tp
        if attention.qk_norm:
            norms = (RMSNorm(config, n, config.layernorm_epsilon) for n in attention.qk_norm_sizes)
            self.q_layernorm, self.k_layernorm = norms
        heads = attention.num_attention_heads // self.tp.size()
        self.sinks = new_weight(config, heads) if attention.sinks else None
        whole_groups = attention.num_key_value_heads >= self.tp.size()
        whole_heads = attention.rope.rotary_dim == attention.head_dim
        self._fused = (
            whole_groups and whole_heads and not (attention.qk_norm or attention.output_gate)
        )
        if self._fused and isinstance(self.linear_qkv, tensor_parallel.ColumnParallelLinear):
            self.linear_qkv.skip_bias_add = True  # It would take a pass, where RoPE's can add it.

    def forward(self, hidden: Tensor, packed_seq_params: PackedRow) -> Any:
        own, row = self.attention, packed_seq_params
        qkv, bias = self.linear_qkv(hidden)
        cos_sin, gate = row.cos_sin[own.rope], None
        if self._fused:
            by_head = qkv.view(len(qkv), self.num_query_groups_per_partition, -1, own.head_dim)
            q, k, v = SplitWithRope.apply(by_head, *cos_sin, bias)
        else:
            q, gate, k, v = self._split(qkv)
            if own.qk_norm:
                q, k = self._normed(q, self.q_layernorm), self._normed(k, self.k_layernorm)
            q, k = _rotated(q, *cos_sin), _rotated(k, *cos_sin)
        options = own.softmax_scale, own.sliding_window, self.sinks
        output = attend_across(row.ulysses_group, q, k, v, row.runs, *options)
        if gate is not None:
            output = output * gate.sigmoid()
        return self.linear_proj(output.reshape(len(qkv), 1, -1))

    def _split(self, qkv: Tensor) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Return this rank's queries, their gates, keys and values as [tokens, heads, head_dim]."""
        own, rank = self.attention, self.tp.rank()
        sharing = max(1, self.tp.size() // own.num_key_value_heads)  # the ranks of one KV head
        if sharing > 1:
            whole = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(qkv, self.tp)
            qkv = whole.chunk(own.num_key_value_heads, dim=-1)[rank // sharing]
        by_head = qkv.reshape(len(qkv), self.num_query_groups_per_partition, -1, own.head_dim)
        q, k, v = by_head.split([by_head.shape[2] - 2, 1, 1], dim=2)
        q, gate = q.flatten(1, 2), None
        if sharing > 1:
            q = q.chunk(sharing, dim=1)[rank % sharing]
        if own.output_gate:
            q, gate = q.unflatten(1, (-1, 2)).unbind(2)
        return q, gate, k.squeeze(2), v.squeeze(2)

    def _normed(self, x: Tensor, norm: RMSNorm) -> Tensor:
        """Normalise each head, or else all heads together, including those of other TP ranks."""
        if self.attention.qk_norm == "head":
            return norm(x)
        exact = x.float()
        squares = exact.square().sum(dim=(1, 2), keepdim=True)
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares, self.tp)
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares, self.tp)
        weight = norm.weight.view(self.tp.size(), *x.shape[1:])[self.tp.rank()]
        return (exact * torch.rsqrt(squares / len(norm.weight) + norm.eps) * weight).to(x.dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to as many of each head's leading dimensions as the tables cover."""
    if (size := 2 * cos.shape[1]) == x.shape[2]:
        return Rope.apply(x, cos, sin)
    rotary, rest = x.split([size, x.shape[2] - size], dim=2)
    return torch.cat([Rope.apply(rotary, cos, sin), rest], dim=2)
