"""Adds LoRA adapters to Megatron's parallel linear layers, and to routed experts."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from hybrid3d.models.lora import EXPERT_ADAPTER, A, B, LoraConfig
from hybrid3d.models.pieces import ParamShard
from hybrid3d.training.layers.gated_mlp import GateAndUpLinear
from hybrid3d.training.layers.moe import ExpertAdapter
from hybrid3d.training.layers.transformer import new_weight


class _Narrow(torch.autograd.Function):
    """Returns `x` for the layer to use, and its product with A.

    The adapter's part of the input's gradient is then added to the layer's within a product. That
    overwrites the layer's, which is right only because the layer alone uses the returned `x`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, a)
        return x, F.linear(x, a)

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dnarrow: Tensor) -> tuple[Tensor, Tensor]:
        x, a = ctx.saved_tensors
        rows = dnarrow.flatten(0, 1)
        return dx.flatten(0, 1).addmm_(rows, a).view(x.shape), rows.T @ x.flatten(0, 1)


class _AddProduct(torch.autograd.Function):
    """Adds `narrow @ b.T` to a linear layer's output, in that output's memory.

    Autograd's own in-place product would copy the gradient, so `.data` hides the change from it.
    That is right only because no linear layer saves its output for its backward pass.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, narrow: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(narrow, b)
        total = output.data
        total.view(len(narrow), -1).addmm_(narrow, b.T)
        return total

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (narrow, b), rows = ctx.saved_tensors, dout.flatten(0, 1)
        return dout, rows @ b, rows.T @ narrow


class Adapter:
    """Adds an adapter's output to a linear layer's, by wrapping its `forward`.

    TP ranks exchange only the narrow product with A. Of A and B, the one on the side that the layer
    does not split is whole on every rank.
    """

    def __init__(
        self, linear: Any, lora: LoraConfig, a: ParamShard, b: ParamShard, config: Any, tp: Any
    ) -> None:
        linear.lora_A, linear.lora_B = new_weight(config, *a.shape), new_weight(config, *b.shape)
        whole = linear.lora_A if a.replicated else linear.lora_B
        whole.sequence_parallel = config.sequence_parallel  # It then sees a part of the tokens.
        self.enabled, self._scale, self._tp = True, lora.scale, tp
        self._mask = torch.tensor(lora.row_mask(a, b), device=whole.device)[:, :, None]
        self._exchange = {
            (True, True): tensor_parallel.gather_from_sequence_parallel_region,
            (True, False): tensor_parallel.copy_to_tensor_model_parallel_region,
            (False, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
            (False, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
        }[a.replicated, config.sequence_parallel]
        self._linear = linear
        self._base_forward = linear.forward
        linear.forward = self._forward

    def _forward(self, x: Tensor) -> Any:
        if not self.enabled:
            return self._base_forward(x)
        x, narrow = _Narrow.apply(x, self._linear.lora_A)
        narrow = self._exchange(narrow, group=self._tp).flatten(0, 1) * self._scale
        b = (self._linear.lora_B[:, None] * self._mask).flatten(1)
        if isinstance(self._linear, GateAndUpLinear):
            return self._base_forward(x, narrow, b)
        output, bias = self._base_forward(x)
        return _AddProduct.apply(output, narrow, b), bias


def add_adapters(
    layer: nn.Module, prefix: str, lora: LoraConfig, shards: list[ParamShard]
) -> list[Adapter | ExpertAdapter]:
    """Give a decoder layer those of the adapters in `shards` whose names begin with `prefix`."""
    own = {s.name.removeprefix(prefix): s for s in shards if s.name.startswith(prefix)}
    groups: Any = layer.pg_collection
    adapters: list[Adapter | ExpertAdapter] = []
    for name in (name.removesuffix(A) for name in own if name.endswith(A)):
        a, b = own[name + A], own[name + B]
        if name.endswith(EXPERT_ADAPTER):
            adapter = ExpertAdapter(lora.scale, a, b, layer.config, groups.expt_tp)
            experts, _, attribute = name.rpartition(".")
            setattr(layer.get_submodule(experts), attribute, adapter)
            adapters.append(adapter)
        else:
            adapters.append(Adapter(layer.get_submodule(name), lora, a, b, layer.config, groups.tp))
    return adapters
