"""These patches let the MoE layers of megatron-core and vLLM run without a GPU."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor
from vllm.distributed import get_dp_group
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.cpu_fused_moe import _CPU_MOE_ACT_FN, CPUFusedMOE
from vllm.model_executor.layers.fused_moe.layer import MoERunner

_all_gather, _apply_experts = dist.all_gather, MoERunner._apply_quant_method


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


def _apply_local_experts(
    _: Any,
    layer: Any,
    hidden: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    *__: Any,
) -> Tensor:
    """Apply this rank's experts. vLLM's own CPU loop does not support expert parallelism."""
    if layer.capture:  # of this replica's tokens, as on a GPU
        shared = get_forward_context().dp_metadata
        sizes = shared.num_tokens_across_dp_cpu.tolist() if shared else [len(topk_ids)]
        layer.capture(topk_ids.split(sizes)[get_dp_group().rank_in_group])
    topk_ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
    output = torch.zeros_like(hidden)
    for expert, (up, down) in enumerate(zip(layer.gate_up_linear, layer.down_linear, strict=True)):
        token, choice = (topk_ids == expert).nonzero(as_tuple=True)
        inner = _CPU_MOE_ACT_FN[activation](up(hidden[token]))
        result = down(inner) * topk_weights[token, choice, None]
        output.index_add_(0, token, result.to(hidden.dtype))
    return output


def _with_capture(runner: Any, *arguments: Any, **options: Any) -> Any:
    """Pass the router's capture hook to the experts, which on a CPU bypass the router."""
    runner.routed_experts.capture = runner.router.capture_fn
    return _apply_experts(runner, *arguments, **options)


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
    CPUFusedMOE.forward_torch = _apply_local_experts
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
    MoERunner._apply_quant_method = _with_capture
