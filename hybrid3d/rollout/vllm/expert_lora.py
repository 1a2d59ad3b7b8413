"""Applies the trainer's LoRA adapters in vLLM's routed experts, beside their frozen weights.

vLLM's `TritonExperts.apply` calls a hook after each of its two products, for its own LoRA. Ours
multiply by A and B with the kernel that it runs the experts with, which takes any rank. They read
the trainer's tensors where the switch has put them, so there is no copy to refresh.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.triton_utils import tl


class Matrices(NamedTuple):
    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]


class Routes:
    """Multiplies each route, a token with one of its experts, by that expert's matrix.

    This is the plain twin of `KernelRoutes`. Neither writes the rows of other ranks' experts.
    """

    def __init__(self, topk_ids: Tensor, expert_map: Tensor | None) -> None:
        self._experts = topk_ids if expert_map is None else expert_map[topk_ids]

    def multiply(
        self, x: Tensor, matrices: Tensor, out: Tensor, weights: Tensor | None = None
    ) -> None:
        """Fill `out`, [tokens, top k, outputs]. `x` has a row for each token, or for each route."""
        x = x.view(len(out), -1, x.shape[1]).expand(-1, out.shape[1], -1)
        for expert, matrix in enumerate(matrices):
            own = self._experts == expert
            product = x[own] @ matrix.T
            if weights is not None:
                product = product * weights[own][:, None]
            out[own] = product.to(out.dtype)


class KernelRoutes(Routes):
    """Sorts the routes and calls vLLM's kernel, with the arguments of `TritonExperts.apply`.

    All shapes follow from the number of tokens, and nothing waits for the GPU.
    """

    def __init__(
        self, topk_ids: Tensor, expert_map: Tensor | None, w1: Tensor, w2: Tensor, num_experts: int
    ) -> None:
        tokens, top_k = topk_ids.shape
        dtype_name = "float32" if w1.dtype == torch.float32 else None
        self._config = fused_moe.try_get_optimal_moe_config(
            w1.size(), w2.size(), top_k, dtype_name, tokens
        )
        self._assignment = fused_moe._prepare_expert_assignment(
            topk_ids,
            self._config,
            tokens,
            top_k,
            num_experts,
            expert_map,
            ignore_invalid_experts=expert_map is not None,
        )

    def multiply(
        self, x: Tensor, matrices: Tensor, out: Tensor, weights: Tensor | None = None
    ) -> None:
        routes_per_row = out.shape[0] * out.shape[1] // len(x)
        fused_moe.invoke_fused_moe_triton_kernel(
            x,
            matrices,
            out,
            None,
            None,
            weights,
            *self._assignment,
            weights is not None,
            routes_per_row,
            self._config,
            compute_type=tl.float32 if x.dtype == torch.float32 else tl.bfloat16,
            use_fp8_w8a8=False,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
        )


class ExpertAdapters:
    """Adds the adapters' output to that of a layer's experts on this rank.

    Under TP a rank has all of A for gate and up, and all of B for down, which gives a partial sum.
    """

    # vLLM expects these two in its LoRA context.
    aux_stream = None
    original_hidden_states = None

    def __init__(self, scale: float, gate_and_up: Matrices | None, down: Matrices | None) -> None:
        self._scale = scale
        self._gate_and_up = gate_and_up
        self._down = down

    def refresh(self) -> None:
        """Do nothing, as nothing is derived from the adapters."""

    def attach(self, layer: Any) -> None:
        experts = layer.quant_method.moe_kernel.fused_experts  # Each layer has its own.
        if not isinstance(experts, LoRAExpertsMixin):
            raise RuntimeError(f"vLLM's {type(experts).__name__} would ignore the LoRA adapters")
        self._num_experts = layer.global_num_experts
        experts.set_lora_context(self)
        vars(experts).update(apply_w13_lora=self._after_gate_and_up, apply_w2_lora=self._after_down)

    def _after_gate_and_up(
        self,
        _: Any,
        *,
        y: Tensor,
        x: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        w1: Tensor,
        w2: Tensor,
        **others: Any,
    ) -> tuple[Routes, None, None, None]:
        """Add to `y`. vLLM hands the first result on to the other hook."""
        routes: Routes
        if x.is_cuda:
            routes = KernelRoutes(topk_ids, expert_map, w1, w2, self._num_experts)
        else:
            routes = Routes(topk_ids, expert_map)
        if self._gate_and_up:
            self._add(routes, self._gate_and_up, x, y)
        return routes, None, None, None

    def _after_down(
        self,
        _: Any,
        *,
        y: Tensor,
        x: Tensor,
        topk_weights: Tensor,
        sorted_token_ids_lora: Routes,
        **others: Any,
    ) -> None:
        """Add to `y`, which vLLM has already scaled by the router's weights."""
        if self._down:
            self._add(sorted_token_ids_lora, self._down, x, y, topk_weights)

    def _add(
        self, routes: Routes, adapter: Matrices, x: Tensor, y: Tensor, weights: Tensor | None = None
    ) -> None:
        narrow = y.new_empty(*y.shape[:2], adapter.a.shape[1])
        routes.multiply(x, adapter.a, narrow)
        change = torch.zeros_like(y)
        routes.multiply(narrow.flatten(0, 1), adapter.b, change, weights)
        y.add_(change, alpha=self._scale)
