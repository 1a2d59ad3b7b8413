"""Applies the trainer's LoRA adapters in vLLM's linear layers, beside their frozen weights."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybrid3d.models.lora import A, B, LoraConfig
from hybrid3d.models.pieces import ParamShard
from hybrid3d.rollout.vllm.expert_lora import ExpertAdapters, Matrices

STACKED = ".w13_weight", ".w2_weight"  # end the names of the routed experts' two parameters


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


def attach_adapters(model: nn.Module, adapters: Adapters) -> None:
    for name, adapter in adapters.items():
        adapter.attach(model.get_submodule(name))
