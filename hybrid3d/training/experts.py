"""The router and the experts that hybrid3d puts into megatron-core's MoE layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybrid3d.training.ops import SwiGlu


def _weight(config: Any, *shape: int) -> Any:
    device = torch.cuda.current_device()
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))


class Router(nn.Module):
    """The top k of a softmax, in fp32, with no auxiliary loss and no dropped tokens."""

    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__()
        self.per_token, self.normalise = config.moe_router_topk, not config.moe_router_pre_softmax
        self.weight = _weight(config, config.num_moe_experts, config.hidden_size)
        self.weight.sequence_parallel = config.sequence_parallel
        self.load = torch.zeros(config.num_moe_experts, device=self.weight.device)  # rows routed

    def set_layer_number(self, number: int) -> None:
        self.layer_number = number

    def forward(self, hidden: Tensor, _: None = None) -> tuple[Tensor, Tensor]:
        """Each row's weight for each expert, and whether it goes there."""
        scores = F.linear(hidden.flatten(0, 1).float(), self.weight.float()).softmax(dim=-1)
        chosen = scores.topk(self.per_token, dim=-1).indices
        routed = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, chosen, True)
        if torch.is_grad_enabled():  # so once per update, with recomputation too
            self.load += routed.sum(dim=0)
        weights = scores * routed
        return weights / weights.sum(dim=-1, keepdim=True) if self.normalise else weights, routed


class Experts(nn.Module):
    """A rank's experts, stacked just as vLLM stacks them, so that the switch need not move them."""

    def __init__(self, count: int, config: Any, **_: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.gate_and_up = _weight(config, count, 2 * width, config.hidden_size)
        self.down = _weight(config, count, config.hidden_size, width)
        self.gate_and_up.allreduce = self.down.allreduce = False  # they have their own DP group

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`rows` are sorted by expert; `counts`, on the CPU, says how many each has."""
        inner = SwiGlu.apply(_by_expert(rows, self.gate_and_up, counts))
        return _by_expert((inner * weights[:, None]).to(rows.dtype), self.down, counts), None


def _by_expert(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    if rows.is_cuda and rows.dtype == torch.bfloat16 and len(rows):
        ends = counts.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
        return F.grouped_mm(rows, matrices.transpose(1, 2), offs=ends)
    each = zip(rows.split(counts.tolist()), matrices, strict=True)
    return torch.cat([F.linear(own, matrix) for own, matrix in each])
