"""Applies the trainer's LoRA adapters in vLLM's linear layers, beside their frozen weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hybrid3d.kernels.decode.low_rank import LowRank, add_adapter
from hybrid3d.models.lora import A, B, LoraConfig
from hybrid3d.models.pieces import ParamShard
from hybrid3d.rollout.vllm.expert_lora import ExpertAdapters, Matrices

STACKED = ".w13_weight", ".w2_weight"  # end the names of the routed experts' two parameters


class Adapter:
    """Adds an adapter's output to a layer's before TP ranks sum theirs, so it costs no collective.

    A row-parallel layer's rank has its own columns of A and all of B, which gives a partial sum.
    """

    def __init__(self, lora: LoraConfig, a: Tensor, b: Tensor, mask: list[list[bool]]) -> None:
        self._b = b
        self._mask = torch.tensor(mask, device=b.device)[:, :, None]
        self._spread = b[:, None] * self._mask  # B, with a block of columns for each matrix in A
        self.low_rank = LowRank(a, self._spread.view(len(b), -1), lora.scale)

    def refresh(self) -> None:
        """Take over B's new values, at the address that the CUDA graphs have."""
        torch.mul(self._b[:, None], self._mask, out=self._spread)

    def attach(self, linear: Any) -> None:
        apply = linear.quant_method.apply

        def with_adapter(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
            return add_adapter(apply(layer, x, bias), x, self.low_rank)

        linear.quant_method.apply = with_adapter  # Each layer has a method object of its own.


Adapters = dict[str, Adapter | ExpertAdapters]  # by the names of their layers in vLLM


def make_adapters(
    lora: LoraConfig, shards: list[ParamShard], weights: Mapping[str, Tensor]
) -> Adapters:
    """Return the adapters among a rank's weights."""
    named = {shard.name: shard for shard in shards}
    adapted = [name.removesuffix(A) for name in named if name.endswith(A)]
    matrices = {name: Matrices(weights[name + A], weights[name + B]) for name in adapted}
    adapters: Adapters = {}
    for name, (a, b) in matrices.items():
        if name.endswith(STACKED):
            layer = name.rpartition(".")[0]
            gate_and_up, down = (matrices.get(layer + ending) for ending in STACKED)
            adapters[layer] = ExpertAdapters(lora.scale, gate_and_up, down)
        else:
            adapters[name] = Adapter(lora, a, b, lora.row_mask(named[name + A], named[name + B]))
    return adapters


def of_linear_layers(adapters: Adapters) -> dict[str, LowRank]:
    return {name: each.low_rank for name, each in adapters.items() if isinstance(each, Adapter)}


def attach_adapters(model: nn.Module, adapters: Adapters) -> None:
    for name, adapter in adapters.items():
        adapter.attach(model.get_submodule(name))
