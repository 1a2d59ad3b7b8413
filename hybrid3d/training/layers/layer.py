"""Defines the decoder layer, with its norms, routing replay and recomputation."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import TransformerLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hybrid3d.training.layers.transformer import PackedRow, RMSNorm


class Layer(TransformerLayer):
    """Extends Megatron's layer with norms after its blocks, routing replay, and recomputation.

    `routing_index` is the layer's position among the model's expert layers, or None if it is
    dense. `built` is called with the finished layer before the next one is allocated.
    """

    def __init__(
        self,
        built: Callable[[nn.Module], None],
        recompute: bool,
        routing_index: int | None,
        post_norms: bool,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._recompute, self._routing_index, config = recompute, routing_index, self.config
        self.post_attention_layernorm, self.post_mlp_layernorm = (
            RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
            if post_norms
            else nn.Identity()
            for _ in range(2)
        )
        self.cuda()  # Megatron makes a shared expert's gate on the host.
        built(self)

    def forward(self, hidden_states: Tensor, packed_seq_params: PackedRow, **_: Any) -> Any:
        inputs = hidden_states, packed_seq_params
        if self._recompute and torch.is_grad_enabled():
            return checkpoint(self._forward, *inputs, use_reentrant=False, early_stop=False), None
        return self._forward(*inputs), None

    def _forward(self, hidden: Tensor, row: PackedRow) -> Tensor:
        """Give the router the experts that generation chose, if there are any, and run the layer.

        A recomputation does both again, since other micro-batches may have used the router since.
        """
        if row.routing and self._routing_index is not None:
            self.mlp.router.replayed = row.routing[self._routing_index]
        normed, hidden = _pre_norm(self.input_layernorm, hidden)
        mixed = _with_bias(*self.self_attention(normed, row))
        hidden = hidden + self.post_attention_layernorm(mixed)
        normed, hidden = _pre_norm(self.pre_mlp_layernorm, hidden)
        hidden = hidden + self.post_mlp_layernorm(_with_bias(*self.mlp(normed)))
        if row.deepstack and self.layer_number <= row.deepstack.features.shape[1]:
            rows, features = row.deepstack
            hidden = hidden.index_add(0, rows, features[:, self.layer_number - 1, None])
        return hidden


def _pre_norm(norm: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return a block's input and its residual. Some families have no norm here."""
    return norm(hidden, with_residual=True) if isinstance(norm, RMSNorm) else (hidden, hidden)


def _with_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    """Add the bias that Megatron's row-parallel layers return beside their output."""
    return output if bias is None else output + bias
