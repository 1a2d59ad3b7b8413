"""Defines the router and the experts that hybrid3d puts into megatron-core's MoE layer."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from hybrid3d.kernels.swiglu import SwiGlu, clamped_swiglu
from hybrid3d.models.mlp import ClampedMoEConfig, GroupedRouting, MoEConfig
from hybrid3d.models.pieces import ParamShard
from hybrid3d.training.layers.transformer import new_replicated_weight, new_weight

RANK_MULTIPLE = 16  # `grouped_mm` takes only rows that are a multiple of 16 bytes apart.


class Router(nn.Module):
    """Chooses each token's experts in fp32, with no auxiliary loss and no dropped tokens."""

    expert_bias: Tensor  # for grouped routing; the engine sets it from the model's constants

    def __init__(self, moe: MoEConfig, config: Any, **_: Any) -> None:
        super().__init__()
        self.moe = moe
        self.weight = new_replicated_weight(config, moe.num_experts, config.hidden_size)
        biased = isinstance(moe, ClampedMoEConfig)
        self.bias = new_replicated_weight(config, moe.num_experts) if biased else None
        # The number of tokens sent to each expert in the updates since this was last zeroed.
        self.load = torch.zeros(moe.num_experts, device=torch.cuda.current_device())
        self.replayed: Tensor | None = None  # each token's experts in the next call; -1 if free

    def set_layer_number(self, number: int) -> None:
        self.layer_number = number

    def forward(self, hidden: Tensor, _: None = None) -> tuple[Tensor, Tensor]:
        """Return each token's weight for each expert, and the mask of its chosen experts."""
        moe, groups = self.moe, self.moe.grouped_routing
        logits = F.linear(hidden.flatten(0, 1).float(), self.weight.float())
        logits = logits if self.bias is None else logits + self.bias
        scores = logits.sigmoid() if groups else logits.softmax(dim=-1)
        ranked = _in_best_groups(scores.detach() + self.expert_bias, groups) if groups else scores
        chosen = ranked.topk(moe.top_k, dim=-1).indices
        if self.replayed is not None:
            chosen, self.replayed = torch.where(self.replayed < 0, chosen, self.replayed), None
        routed = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, chosen, True)
        if torch.is_grad_enabled():  # so once per update, with recomputation too
            self.load += routed.sum(dim=0)
        weights = scores * routed
        if moe.norm_topk_prob:
            weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
        return weights * groups.scaling_factor if groups else weights, routed


def _in_best_groups(scores: Tensor, groups: GroupedRouting) -> Tensor:
    """Return router scores with -inf for the experts outside each token's top expert groups.

    As in DeepSeek-V3, a group is ranked by the sum of its two highest scores.
    """
    by_group = scores.unflatten(1, (groups.num_groups, -1))
    best = by_group.topk(2).values.sum(dim=-1).topk(groups.top_k_groups).indices
    penalty = torch.full_like(by_group[..., 0], -torch.inf).scatter_(1, best, 0)
    return (by_group + penalty[..., None]).flatten(1)


class ExpertAdapter(nn.Module):
    """Adds each expert's LoRA adapter to the output of one of its two matrices.

    Expert TP ranks have the same tokens. Each has some columns of A and some rows of B, and they
    sum the narrow product between the two.
    """

    def __init__(self, scale: float, a: ParamShard, b: ParamShard, config: Any, tp: Any) -> None:
        super().__init__()
        self.lora_A = new_weight(config, *a.shape)
        self.lora_B = new_weight(config, *b.shape)
        self.lora_A.allreduce = self.lora_B.allreduce = False  # They have the experts' DP group.
        self.enabled = True
        self._scale = scale
        self._tp = tp

    def forward(self, output: Tensor, tokens: Tensor, counts: Tensor) -> Tensor:
        if not self.enabled:
            return output
        a, b = self.lora_A, self.lora_B
        tp = self._tp
        if padding := -a.shape[1] % RANK_MULTIPLE:
            a = F.pad(a, (0, 0, 0, padding))
            b = F.pad(b, (0, padding))
        if tokens.shape[1] > a.shape[2]:  # The input of gate and up is whole on each rank.
            tokens = tokens.chunk(tp.size(), dim=1)[tp.rank()].contiguous()
        narrow = _grouped_linear(tokens, a, counts)
        if tp.size() > 1:  # The first sums the product, and the second its gradient.
            narrow = tensor_parallel.reduce_from_tensor_model_parallel_region(narrow, group=tp)
            narrow = tensor_parallel.copy_to_tensor_model_parallel_region(narrow, group=tp)
        change = _grouped_linear(narrow * self._scale, b, counts)
        if others := output.shape[1] - b.shape[1]:  # The output of down is a partial sum.
            before = b.shape[1] * tp.rank()
            change = F.pad(change, (before, others - before))
        return output + change


class Experts(nn.Module):
    """Runs a rank's experts, whose weights are stacked as in vLLM so that both can share them."""

    def __init__(self, num_local_experts: int, config: Any, **_: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.gate_and_up = new_weight(config, num_local_experts, 2 * width, config.hidden_size)
        self.down = new_weight(config, num_local_experts, config.hidden_size, width)
        self.gate_and_up.allreduce = self.down.allreduce = False  # they have their own DP group
        self.gate_and_up_adapter: ExpertAdapter | None = None
        self.down_adapter: ExpertAdapter | None = None

    def forward(self, tokens: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """Run each token through its expert, and scale the result by the router's weight.

        `tokens` are sorted by expert, and `counts`, on the CPU, says how many each expert has.
        """
        inner = SwiGlu.apply(self._gate_and_up(tokens, counts))
        return self._down((inner * weights[:, None]).to(tokens.dtype), counts), None

    def _gate_and_up(self, tokens: Tensor, counts: Tensor) -> Tensor:
        output = _grouped_linear(tokens, self.gate_and_up, counts)
        adapter = self.gate_and_up_adapter
        return adapter(output, tokens, counts) if adapter else output

    def _down(self, inner: Tensor, counts: Tensor) -> Tensor:
        output = _grouped_linear(inner, self.down, counts)
        adapter = self.down_adapter
        return adapter(output, inner, counts) if adapter else output


class ClampedExperts(Experts):
    """Runs a rank's experts of gpt-oss, which have biases and a clamped SwiGLU."""

    def __init__(self, num_local_experts: int, config: Any, pg_collection: Any) -> None:
        super().__init__(num_local_experts, config)
        tp = pg_collection.expt_tp
        own = config.hidden_size // tp.size()
        self.gate_and_up_bias = new_weight(config, *self.gate_and_up.shape[:2])
        self.down_bias = new_weight(config, num_local_experts, own)
        self.gate_and_up_bias.allreduce = self.down_bias.allreduce = False
        self._others = own * tp.rank(), own * (tp.size() - 1 - tp.rank())  # other ranks' columns

    def forward(self, tokens: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        # Adding a bias as a product with this sums its gradient in fp32, as indexing would not.
        identity = torch.eye(len(counts), dtype=tokens.dtype, device=tokens.device)
        repeats = counts.to(tokens.device, non_blocking=True)
        one_hot = identity.repeat_interleave(repeats, dim=0, output_size=len(tokens))
        both = self._gate_and_up(tokens, counts).addmm(one_hot, self.gate_and_up_bias)
        inner = clamped_swiglu(both)
        inner, one_hot = ((x * weights[:, None]).to(tokens.dtype) for x in (inner, one_hot))
        output = self._down(inner, counts)
        return output.addmm(one_hot, F.pad(self.down_bias, self._others)), None


def _grouped_linear(tokens: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    """Multiply each token by its expert's matrix. Tokens are sorted by expert, `counts` each."""
    if tokens.is_cuda and tokens.dtype == torch.bfloat16 and len(tokens):
        ends = counts.cumsum(0, dtype=torch.int32).to(tokens.device, non_blocking=True)
        return F.grouped_mm(tokens, matrices.transpose(1, 2), offs=ends)
    each = zip(tokens.split(counts.tolist()), matrices, strict=True)
    return torch.cat([F.linear(own, matrix) for own, matrix in each])
