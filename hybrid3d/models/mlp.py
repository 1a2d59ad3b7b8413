"""Describes the kinds of MLP: a dense gated one, and mixtures of experts (MoE)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hybrid3d.models.layer import MLP
from hybrid3d.models.weights import ModulePath, Shape, TPSplit, Weight

ROUTING_BIAS = "gate.e_score_correction_bias"  # its Hugging Face name within an MoE module


@dataclass(frozen=True)
class DenseMLPConfig(MLP):
    """Describes a gated MLP that every token goes through."""

    intermediate_size: int
    activation: Literal["swiglu", "geglu"] = "swiglu"
    bias: bool = False

    @property
    def dense_size(self) -> int:
        return self.intermediate_size

    def weights(self, path: ModulePath, hidden_size: int) -> Iterator[Weight]:
        parts = dict.fromkeys(["gate_proj", "up_proj"], (self.intermediate_size, hidden_size))
        yield path.fused_weight("linear_fc1", "gate_up_proj", "rows", parts)
        yield path.weight("linear_fc2", "down_proj", "columns", hidden_size, self.intermediate_size)
        if self.bias:
            biases = {name: shape[:1] for name, shape in parts.items()}
            yield path.fused_weight("linear_fc1", "gate_up_proj", "rows", biases, "bias")
            yield path.bias("linear_fc2", "down_proj", hidden_size)

    def saved_per_token(self, hidden_size: int) -> int:
        return (3 if self.activation == "swiglu" else 4) * self.intermediate_size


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
    shared_gate: bool = False  # a sigmoid of the input scales the shared expert's output

    needs_sequence_parallel = True

    @property
    def dense_size(self) -> int:
        return self.shared_intermediate_size

    def weights(self, path: ModulePath, hidden_size: int) -> Iterator[Weight]:
        yield path.weight("router", "gate", "none", self.num_experts, hidden_size)
        yield from self._expert_weights(path.child("experts"), hidden_size)
        if self.shared_intermediate_size:
            shared = path.child("shared_experts", "shared_expert" if self.shared_gate else None)
            yield from DenseMLPConfig(self.shared_intermediate_size).weights(shared, hidden_size)
        if self.shared_gate:
            names = "shared_experts.gate_weight", "shared_expert_gate.weight"
            yield path.parameter(*names, "none", 1, hidden_size)

    def split_sizes(self, hidden_size: int) -> dict[str, int]:
        """Return the sizes that TP divides when it splits an expert, by what errors call them."""
        return {"an expert's width": self.intermediate_size}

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


@dataclass(frozen=True)
class ClampedMoEConfig(MoEConfig):
    """Describes gpt-oss's experts, which have biases and a clamped SwiGLU, and a biased router.

    The rows of an expert's gate and up projections alternate. TP splits the bias of the down
    projection too, and each rank adds its slice to its partial sum.
    """

    def weights(self, path: ModulePath, hidden_size: int) -> Iterator[Weight]:
        yield path.weight("router", "router", "none", self.num_experts, hidden_size)
        yield path.bias("router", "router", self.num_experts)
        width, experts = self.intermediate_size, path.child("experts")
        tensors: list[tuple[str, str, str, TPSplit, Shape]] = [
            ("gate_and_up", "w13_weight", "gate_up_proj.weight", "rows", (2 * width, hidden_size)),
            ("down", "w2_weight", "down_proj.weight", "columns", (hidden_size, width)),
            ("gate_and_up_bias", "w13_bias", "gate_up_proj.bias", "rows", (2 * width,)),
            ("down_bias", "w2_bias", "down_proj.bias", "rows", (hidden_size,)),
        ]
        for megatron, vllm, hf, split, shape in tensors:
            parts = {f"{experts.hf}.{index}.{hf}": shape for index in range(self.num_experts)}
            names = experts.child(megatron, f"routed_experts.{vllm}")
            yield Weight(*names, split, parts, self.num_experts)

    def split_sizes(self, hidden_size: int) -> dict[str, int]:
        return super().split_sizes(hidden_size) | {"the hidden size": hidden_size}

    def saved_per_token(self, hidden_size: int) -> int:
        return super().saved_per_token(hidden_size) + 5 * self.top_k * self.intermediate_size
