"""These patches let the MoE layers of megatron-core and vLLM run without a GPU."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

from hybrid3d.kernels.swiglu import swiglu_fwd_torch

CLAMPED_SWIGLU = SimpleNamespace(alpha=1.702, limit=7.0)  # as in vLLM's kernel

_all_gather = dist.all_gather


def _uneven_all_gather(
    outputs: list[Tensor], own: Tensor, group: Any = None, **options: Any
) -> Any:
    """All-gather tensors of different sizes, which gloo cannot do, with one broadcast per rank."""
    if all(output.shape == own.shape for output in outputs):
        return _all_gather(outputs, own, group, **options)
    outputs[dist.get_rank(group)].copy_(own)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


def _sizes_to_host(dispatcher: Any, point: str, counts: Tensor) -> Tensor:
    for name in "input_splits", "output_splits", "output_splits_tp":
        if isinstance(sizes := getattr(dispatcher, name), Tensor):
            setattr(dispatcher, name, sizes.numpy())
    return counts


class PlainExperts(LoRAExpertsMixin, CPUUnquantizedExperts):
    """Applies this rank's experts in a loop, on the weights as the trainer has them.

    It calls the hooks for LoRA where vLLM's experts for GPUs do.
    """

    def process_weights_after_loading(self, layer: Any) -> None:
        """Leave the weights as they are. vLLM would pack them for its compiled kernels."""

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        expert_map: Tensor | None,
        **_: Any,
    ) -> None:
        activations: dict[MoEActivation, Callable[[Tensor], Tensor]] = {
            MoEActivation.SILU: swiglu_fwd_torch,
            MoEActivation.SWIGLUOAI: partial(SwigluOAIAndMul.forward_native, CLAMPED_SWIGLU),
        }
        activate = activations[activation]
        local_ids = topk_ids if expert_map is None else expert_map[topk_ids]
        routes = [(local_ids == expert).nonzero(as_tuple=True) for expert in range(len(w1))]
        both = hidden_states.new_zeros(*topk_ids.shape, w1.shape[1])
        for expert, (token, choice) in enumerate(routes):
            both[token, choice] = _linear(hidden_states[token], w1, self.w1_bias, expert)
        if lora := self._lora_context:
            sorted_ids, *_rest = self.apply_w13_lora(
                lora,
                y=both,
                x=hidden_states,
                topk_ids=topk_ids,
                expert_map=expert_map,
                w1=w1,
                w2=w2,
            )
        inner = hidden_states.new_zeros(*topk_ids.shape, w2.shape[2])
        results = hidden_states.new_zeros(*topk_ids.shape, w2.shape[1])
        for expert, own in enumerate(routes):
            inner[own] = activate(both[own])
            result = _linear(inner[own], w2, self.w2_bias, expert) * topk_weights[own][:, None]
            results[own] = result.to(results.dtype)
        if lora:
            self.apply_w2_lora(
                lora,
                y=results,
                x=inner.flatten(0, 1),
                topk_weights=topk_weights,
                sorted_token_ids_lora=sorted_ids,
            )
        total = torch.zeros_like(hidden_states)
        for token, choice in routes:
            total.index_add_(0, token, results[token, choice])
        output.copy_(total)


def _linear(x: Tensor, weights: Tensor, biases: Tensor | None, expert: int) -> Tensor:
    return F.linear(x, weights[expert], None if biases is None else biases[expert])


def _all_gatherv(communicator: Any, tensors: list[Tensor], dim: int, sizes: list[int]) -> Any:
    gathered = [each.new_empty(sum(sizes), *each.shape[1:]) for each in tensors]
    for whole, own in zip(gathered, tensors, strict=True):
        _uneven_all_gather(list(whole.split(sizes)), own.contiguous(), communicator.device_group)
    return gathered


def _reduce_scatterv(communicator: Any, whole: Tensor, dim: int, sizes: list[int]) -> Tensor:
    return communicator.all_reduce(whole).split(sizes)[communicator.rank_in_group]


def install() -> None:
    vars(dist)["all_gather"] = _uneven_all_gather
    MoEAlltoAllTokenDispatcher.cuda_dtoh_stream = "none is needed"
    MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = _sizes_to_host
    backend = UnquantizedMoeBackend.CPU, PlainExperts
    unquantized_fused_moe_method.select_unquantized_moe_backend = lambda moe_config: backend
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
