"""Implements Gated DeltaNet over packed sequences, which megatron-core's own layer refuses."""

from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor, nn

from hybrid3d.errors import InputError
from hybrid3d.kernels.delta_rule import convolve, delta_rule
from hybrid3d.models.delta_net import GatedDeltaNetConfig
from hybrid3d.training.layers.context_parallel import HeadExchange
from hybrid3d.training.layers.transformer import PackedRow, RMSNorm, new_weight


class GatedDeltaNet(nn.Module):
    """Computes Gated DeltaNet for this TP rank's heads, under sequence parallelism.

    A shared prompt goes through the projections once. The convolution and the recurrence get a copy
    of it before each response, so no state passes from one sequence to another.
    """

    def __init__(
        self,
        config: Any,
        mixer: GatedDeltaNetConfig,
        linear_classes: tuple[type, type],
        pg_collection: Any,
        **_: Any,
    ) -> None:
        super().__init__()
        (column, row), hidden_size, tp = linear_classes, config.hidden_size, pg_collection.tp.size()
        self.mixer, self.sizes = mixer, [size // tp for size in mixer.qkv_sizes]
        self.key_heads, heads = mixer.num_attention_heads // tp, mixer.num_value_heads // tp
        qkv_size, value_size = sum(mixer.qkv_sizes), mixer.qkv_sizes[2]
        common = {"config": config, "init_method": config.init_method, "bias": False}
        common |= {"skip_bias_add": True, "is_expert": False, "tp_group": pg_collection.tp}
        self.in_proj_qkvz = column(
            hidden_size, qkv_size + value_size, gather_output=False, **common
        )
        self.in_proj_ba = ColumnParallelLinear(hidden_size, 2 * mixer.num_value_heads, **common)
        self.conv1d = new_weight(config, qkv_size // tp, 1, mixer.conv_kernel_dim)
        self.dt_bias, self.A_log = new_weight(config, heads), new_weight(config, heads)
        self.norm = RMSNorm(config, mixer.value_head_dim, config.layernorm_epsilon, False)
        self.linear_proj = row(value_size, hidden_size, input_is_parallel=True, **common)
        if self.conv1d.is_cuda and not find_spec("fla"):
            raise InputError("on a GPU, Gated DeltaNet layers need the extra hybrid3d[fla]")

    def forward(self, hidden: Tensor, packed_seq_params: PackedRow) -> Any:
        mixer, runs = self.mixer, packed_seq_params.runs
        qkv, z, b, a = self._project(hidden)
        log_decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        beta, ends = b.sigmoid(), (runs.key_ends, runs.cu_seqlens_k)
        exchange = HeadExchange(packed_seq_params.ulysses_group, b.shape[1], self.key_heads)
        filters, sizes = self.conv1d, self.sizes
        if exchange.group:
            parts = [exchange.to_heads(*each).flatten(1) for each in self._by_head(qkv, 1)]
            qkv, sizes = torch.cat(parts, dim=1), [part.shape[1] for part in parts]
            own = (exchange.own_heads(*each) for each in self._by_head(filters, 0))
            filters = torch.cat([each.flatten(0, 1) for each in own])
            log_decay, beta = exchange.to_heads(log_decay), exchange.to_heads(beta)
        if runs.key_rows is not None:
            qkv, log_decay, beta = (
                x.index_select(0, runs.key_rows) for x in (qkv, log_decay, beta)
            )
        q, k, v = convolve(qkv, filters, *ends).split(sizes, dim=1)
        q, k = (x.unflatten(1, (-1, mixer.key_head_dim)) for x in (q, k))
        output = delta_rule(
            q, k, v.unflatten(1, (-1, mixer.value_head_dim)), log_decay, beta, *ends
        )
        if runs.key_rows is not None:
            output = runs.own_rows(output)
        output = self.norm(exchange.to_tokens(output))
        return self.linear_proj((output.flatten(1) * F.silu(z))[:, None])

    def _by_head(self, channels: Tensor, dim: int) -> list[tuple[Tensor, bool]]:
        """Split a dimension into Q, K and V by head, and say of each if value heads share it."""
        q, k, v = channels.split(self.sizes, dim)
        q, k = (x.unflatten(dim, (self.key_heads, -1)) for x in (q, k))
        return [(q, True), (k, True), (v.unflatten(dim, (-1, self.mixer.value_head_dim)), False)]

    def _project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Return Q, K and V side by side, and Z, B and A, each as [tokens, width]."""
        qkvz, ba = self.in_proj_qkvz(hidden)[0].squeeze(1), self.in_proj_ba(hidden)[0].squeeze(1)
        if not self.mixer.interleaved:
            return *qkvz.split([sum(self.sizes), self.sizes[2]], dim=1), *ba.chunk(2, dim=1)
        sizes = [size // self.key_heads for size in (*self.sizes, self.sizes[2])]
        by_head = qkvz.unflatten(1, (self.key_heads, -1)).split(sizes, dim=2)
        of_ba = ba.unflatten(1, (self.key_heads, -1)).chunk(2, dim=2)
        *qkv, z, b, a = (x.flatten(1) for x in (*by_head, *of_ba))
        return torch.cat(qkv, dim=1), z, b, a
