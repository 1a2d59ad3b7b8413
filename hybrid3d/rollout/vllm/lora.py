"""Applies the trainer's LoRA adapters in vLLM's linear layers, beside their frozen weights."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybrid3d.models.lora import A, B, LoraConfig
from hybrid3d.models.pieces import ParamShard


class Adapter:
    """Adds an adapter's output to a layer's before TP ranks sum theirs, so it costs no collective.

    A row-parallel layer's rank has its own columns of A and all of B, which gives a partial sum.
    """

    def __init__(self, lora: LoraConfig, a: Tensor, b: Tensor, mask: list[list[bool]]) -> None:
        self._a, self._b, self._scale = a, b, lora.scale
        self._mask = torch.tensor(mask, device=b.device)[:, :, None]
        self._spread = b[:, None] * self._mask  # B, with a block of columns for each matrix in A

    def refresh(self) -> None:
        """Take over B's new values, at the address that the CUDA graphs have."""
        torch.mul(self._b[:, None], self._mask, out=self._spread)

    def attach(self, linear: Any) -> None:
        apply = linear.quant_method.apply

        def with_adapter(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
            output, narrow = apply(layer, x, bias), F.linear(x, self._a).flatten(0, -2)
            output.view(len(narrow), -1).addmm_(
                narrow, self._spread.flatten(1).T, alpha=self._scale
            )
            return output

        linear.quant_method.apply = with_adapter  # Each layer has a method object of its own.


def make_adapters(
    lora: LoraConfig, shards: list[ParamShard], weights: Mapping[str, Tensor]
) -> dict[str, Adapter]:
    """Return the adapters among a rank's weights, by the names of their layers in vLLM."""
    named = {shard.name: shard for shard in shards}
    layers = (name.removesuffix(A) for name in named if name.endswith(A))
    return {
        n: Adapter(lora, weights[n + A], weights[n + B], lora.row_mask(named[n + A], named[n + B]))
        for n in layers
    }


def attach_adapters(model: nn.Module, adapters: Mapping[str, Adapter]) -> None:
    for name, adapter in adapters.items():
        adapter.attach(model.get_submodule(name))
