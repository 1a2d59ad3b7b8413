"""Implements Gated DeltaNet over packed sequences, which megatron-core's own layer refuses."""

from importlib.util import find_spec
from typing import Any

import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor, nn

from hybrid3d.errors import InputError
from hybrid3d.kernels.convolution import convolve
from hybrid3d.kernels.delta_rule import Inputs, delta_rule, gated_norm
from hybrid3d.models.delta_net import GatedDeltaNetConfig
from hybrid3d.training.layers.context_parallel import HeadExchange
from hybrid3d.training.layers.transformer import PackedRow, new_replicated_weight, new_weight


class GatedRMSNorm(nn.Module):
    """Normalises each head, and multiplies it by SiLU of a gate."""

    def __init__(self, config: Any, head_dim: int) -> None:
        super().__init__()
        self.eps, self.weight = config.layernorm_epsilon, new_replicated_weight(config, head_dim)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_norm(x, gate, self.weight, self.eps)


class GatedDeltaNet(nn.Module):
    """Computes Gated DeltaNet for this TP rank's heads, under sequence parallelism."""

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
        self.norm = GatedRMSNorm(config, mixer.value_head_dim)
        self.linear_proj = row(value_size, hidden_size, input_is_parallel=True, **common)
        if self.conv1d.is_cuda and not find_spec("fla"):
            raise InputError("on a GPU, Gated DeltaNet layers need the extra hybrid3d[fla]")

    def forward(self, hidden: Tensor, packed_seq_params: PackedRow) -> Any:
        assert packed_seq_params.recurrence
        windows, runs, prefixes = packed_seq_params.recurrence
        *qkv, z, b, a = self._project(hidden)
        exchange = HeadExchange(packed_seq_params.ulysses_group, b.shape[1], self.key_heads)

        def convolved(x: Tensor, filters: Tensor, is_q_or_k: bool) -> Tensor:
            filters = exchange.own_heads(filters.unflatten(0, x.shape[1:]), shared=is_q_or_k)
            x = exchange.to_heads(x, shared=is_q_or_k)
            return convolve(x, filters.flatten(0, 1), windows, is_q_or_k)

        # One at a time, Q, K and V come out contiguous, as the recurrence needs them.
        q, k, v = map(convolved, qkv, self.conv1d.split(self.sizes), [True, True, False])
        log_decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        inputs = Inputs(q, k, v, exchange.to_heads(log_decay), exchange.to_heads(b.sigmoid()))
        output = delta_rule(inputs, runs, prefixes)
        output = self.norm(exchange.to_tokens(output), z)
        return self.linear_proj(output.reshape(len(output), 1, -1))

    def _project(self, hidden: Tensor) -> list[Tensor]:
        """Return Q, K, V and Z as [tokens, heads, head_dim], and B and A as [tokens, heads]."""
        qkvz, ba = self.in_proj_qkvz(hidden)[0], self.in_proj_ba(hidden)[0]
        mixer, tokens = self.mixer, len(qkvz)
        groups = self.key_heads if mixer.interleaved else 1
        sizes = [size // groups for size in (*self.sizes, self.sizes[2])]
        parts = qkvz.view(tokens, groups, -1).split(sizes, dim=2)
        head_dims = 2 * [mixer.key_head_dim] + 2 * [mixer.value_head_dim]
        by_head = (x.reshape(tokens, -1, size) for x, size in zip(parts, head_dims, strict=True))
        return [*by_head, *(x.flatten(1) for x in ba.view(tokens, groups, -1).chunk(2, dim=2))]
