"""The router and the experts that hybrid3d puts into megatron-core's MoE layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybrid3d.kernels.swiglu import SwiGlu
from hybrid3d.models.spec import Groups, MoEConfig
from hybrid3d.training.layers.transformer import new_weight


class Router(nn.Module):
    """Chooses in fp32, with no auxiliary loss and no dropped tokens."""

    bias: Tensor  # with groups: one of the model's constants

    def __init__(self, moe: MoEConfig, config: Any, **_: Any) -> None:
        super().__init__()
        self.moe = moe
        self.weight = new_weight(config, moe.experts, config.hidden_size)
        self.weight.sequence_parallel = config.sequence_parallel
        self.load = torch.zeros(moe.experts, device=torch.cuda.current_device())  # rows routed
        self.replayed: Tensor | None = None  # for the next call: each row's experts, or -1

    def set_layer_number(self, number: int) -> None:
        self.layer_number = number

    def forward(self, hidden: Tensor, _: None = None) -> tuple[Tensor, Tensor]:
        """Each row's weight for each expert, and whether it goes there."""
        moe, groups = self.moe, self.moe.groups
        logits = F.linear(hidden.flatten(0, 1).float(), self.weight.float())
        scores = logits.sigmoid() if groups else logits.softmax(dim=-1)
        ranked = _in_best_groups(scores.detach() + self.bias, groups) if groups else scores
        chosen = ranked.topk(moe.per_token, dim=-1).indices
        if self.replayed is not None:
            chosen, self.replayed = torch.where(self.replayed < 0, chosen, self.replayed), None
        routed = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, chosen, True)
        if torch.is_grad_enabled():  # so once per update, with recomputation too
            self.load += routed.sum(dim=0)
        weights = scores * routed
        if moe.normalise:
            weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
        return weights * groups.scale if groups else weights, routed


def _in_best_groups(scores: Tensor, groups: Groups) -> Tensor:
    """A group counts as much as its two best experts; all others' scores become -inf."""
    by_group = scores.unflatten(1, (groups.total, -1))
    best = by_group.topk(2).values.sum(dim=-1).topk(groups.per_token).indices
    penalty = torch.full_like(by_group[..., 0], -torch.inf).scatter_(1, best, 0)
    return (by_group + penalty[..., None]).flatten(1)


class Experts(nn.Module):
    """A rank's experts, stacked just as vLLM stacks them, so that the switch need not move them."""

    def __init__(self, count: int, config: Any, **_: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.gate_and_up = new_weight(config, count, 2 * width, config.hidden_size)
        self.down = new_weight(config, count, config.hidden_size, width)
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
