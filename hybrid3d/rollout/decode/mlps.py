"""The decode step's MLPs. Each takes normed hidden states, and returns partial sums."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from hybrid3d.kernels.decode import step as kernels
from hybrid3d.kernels.decode.experts import ExpertWeights, apply_experts, route
from hybrid3d.kernels.decode.linear import uses_decode_kernels
from hybrid3d.models.mlp import ClampedMoEConfig, DenseMLPConfig, MoEConfig
from hybrid3d.rollout.decode.shards import Shards

# With at most one route for this many experts, few routes share one. vLLM sorts none then either.
EXPERTS_PER_ROUTE = 4


class VllmExperts(NamedTuple):
    """Describes vLLM's module for one layer's router and experts."""

    forward: Callable[[Tensor], Tensor]  # It applies their adapters, and records the routing.
    has_adapters: bool
    record_routing: Callable[[Tensor], None] | None


class DenseMLP:
    def __init__(self, spec: DenseMLPConfig, shards: Shards, path: str) -> None:
        self._tp = shards.tp
        self._gelu = spec.activation == "geglu"
        self._gate_up = shards.linear(f"{path}.gate_up_proj")
        self._down = shards.linear(f"{path}.down_proj")

    def __call__(self, x: Tensor) -> Tensor:
        gated_linear = kernels.gated_linear
        if not uses_decode_kernels(x, self._gate_up.adapter):
            gated_linear = kernels.gated_linear_torch
        inner = gated_linear(x, self._gate_up.weight, self._gate_up.adapter, self._gelu)
        return self._down.row_parallel(inner, self._tp)


class Experts:
    """Runs vLLM's module, or our three kernels in the place of its many if there are few rows.

    Ours serve a softmax router, on a rank that has a part of every expert, with no shared expert
    and no adapter.
    """

    def __init__(self, spec: MoEConfig, shards: Shards, path: str, vllm: VllmExperts) -> None:
        self._spec = spec
        self._tp = shards.tp
        self._vllm = vllm
        shards.leave_to_vllm(path)
        stacked = f"{path}.experts.routed_experts"
        is_gpt_oss = isinstance(spec, ClampedMoEConfig)
        self._weights = ExpertWeights(
            shards.tensor(f"{stacked}.w13_weight"),
            shards.tensor(f"{stacked}.w2_weight"),
            shards.optional(f"{stacked}.w13_bias"),
            shards.optional(f"{stacked}.w2_bias"),
            clamped=is_gpt_oss,
        )
        router = "router" if is_gpt_oss else "gate"
        self._router = shards.linear(f"{path}.{router}")
        is_plain = not (spec.grouped_routing or spec.shared_intermediate_size or vllm.has_adapters)
        self._most_own_rows = 0
        if is_plain and len(self._weights.down) == spec.num_experts:
            self._most_own_rows = max(1, spec.num_experts // (EXPERTS_PER_ROUTE * spec.top_k))

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) > self._most_own_rows:
            return self._vllm.forward(x).contiguous()[None]
        routes = route(self._router.partial_sums(x), self._spec.top_k, self._spec.norm_topk_prob)
        if self._vllm.record_routing:
            self._vllm.record_routing(routes.experts.T)
        sums = apply_experts(x, self._weights, routes)
        if self._tp.world_size == 1:
            return sums
        return self._tp.all_reduce(sums.sum(0).to(x.dtype))[None]
