"""Describes the kinds of MLP: a dense SwiGLU, and a mixture of experts (MoE)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hybrid3d.models.layer import MLP
from hybrid3d.models.weights import ModulePath, Shape, Weight

ROUTING_BIAS = "gate.e_score_correction_bias"  # its Hugging Face name within an MoE module


@dataclass(frozen=True)
class DenseMLPConfig(MLP):
    """Describes a SwiGLU MLP that every token goes through."""

    intermediate_size: int

    @property
    def dense_size(self) -> int:
        return self.intermediate_size

    def weights(self, path: ModulePath, hidden_size: int) -> Iterator[Weight]:
        parts = dict.fromkeys(["gate_proj", "up_proj"], (self.intermediate_size, hidden_size))
        yield path.fused_weight("linear_fc1", "gate_up_proj", "rows", parts)
        yield path.weight("linear_fc2", "down_proj", "columns", hidden_size, self.intermediate_size)

    def saved_per_token(self, hidden_size: int) -> int:
        return 3 * self.intermediate_size


class GroupedRouting(NamedTuple):
    """Describes DeepSeek's router, which picks the best groups of experts and then experts in them.

    It scores experts with a sigmoid, and adds a fixed bias to the scores only to rank them.
    """

    num_groups: int
    top_k_groups: int
    scaling_factor: float  # multiplies the chosen experts' weights


@dataclass(frozen=True)
class MoEConfig(MLP):
    """Describes a mixture of SwiGLU experts, of which a router chooses `top_k` for each token."""

    num_experts: int
    top_k: int
    intermediate_size: int  # of one routed expert
    norm_topk_prob: bool  # the chosen experts' weights are scaled to a sum of 1
    shared_intermediate_size: int = 0  # of the shared expert, which every token goes through
    grouped_routing: GroupedRouting | None = None  # None: the top k of a softmax

    needs_sequence_parallel = True

    @property
    def dense_size(self) -> int:
        return self.shared_intermediate_size

    def weights(self, path: ModulePath, hidden_size: int) -> Iterator[Weight]:
        yield path.weight("router", "gate", "none", self.num_experts, hidden_size)
        yield from self._expert_weights(path.child("experts"), hidden_size)
        if self.shared_intermediate_size:
            shared = DenseMLPConfig(self.shared_intermediate_size)
            yield from shared.weights(path.child("shared_experts"), hidden_size)

    def _expert_weights(self, path: ModulePath, hidden_size: int) -> Iterator[Weight]:
        count, shape = self.num_experts, (self.intermediate_size, hidden_size)
        experts = [f"{path.hf}.{index}" for index in range(count)]
        gate_up: dict[str, Shape] = {
            f"{expert}.{name}.weight": shape
            for expert in experts
            for name in ("gate_proj", "up_proj")
        }
        down: dict[str, Shape] = {f"{expert}.down_proj.weight": shape[::-1] for expert in experts}
        vllm = f"{path.hf}.routed_experts"
        yield Weight(f"{path.megatron}.gate_and_up", f"{vllm}.w13_weight", "rows", gate_up, count)
        yield Weight(f"{path.megatron}.down", f"{vllm}.w2_weight", "columns", down, count)

    def constants(self, path: ModulePath) -> dict[str, Shape]:
        return {f"{path.hf}.{ROUTING_BIAS}": (self.num_experts,)} if self.grouped_routing else {}

    def flops_per_token(self, hidden_size: int) -> int:
        active_size = self.top_k * self.intermediate_size + self.shared_intermediate_size
        return 2 * hidden_size * (self.num_experts + 3 * active_size)

    def saved_per_token(self, hidden_size: int) -> int:
        router = 2 * hidden_size + 6 * self.num_experts  # doubled, as the router is in fp32
        routed = self.top_k * (hidden_size + 4 * self.intermediate_size)
        return router + routed + 3 * self.shared_intermediate_size

    def routed_per_token(self, hidden_size: int) -> int:
        return self.top_k * (hidden_size + 3 * self.intermediate_size)
