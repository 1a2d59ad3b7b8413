"""Which modules make up each layer: megatron-core's layer spec."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerLayer
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hybrid3d.job.role import Role
from hybrid3d.training.layers.mla import LatentAttention
from hybrid3d.training.layers.moe import Experts, Router
from hybrid3d.training.layers.transformer import GatedActivation, PackedAttention, RMSNorm


class Layer(TransformerLayer):
    def __init__(self, built: Callable[[nn.Module], None], recompute: bool, **options: Any) -> None:
        """`built` sees the layer before the next is allocated."""
        super().__init__(**options)
        self._recompute = recompute
        built(self)

    def forward(self, hidden_states: Tensor, **options: Any) -> Any:
        run: Any = partial(self._forward, **options)
        if self._recompute and torch.is_grad_enabled():
            return checkpoint(run, hidden_states, use_reentrant=False, early_stop=False)
        return run(hidden_states)

    def _forward(self, hidden_states: Tensor, **options: Any) -> Any:
        """Also runs for a recomputation, when other micro-batches may have been here since."""
        routing = options["packed_seq_params"].routing
        if routing is not None and self.is_moe_layer:
            router = self.mlp.router
            router.replayed = routing[:, self.layer_number - 1 - router.moe.first_layer]
        return super().forward(hidden_states, **options)


def layer_spec(role: Role, index: int, built: Callable[[nn.Module], None]) -> ModuleSpec:
    parts = get_gpt_layer_local_spec(normalization="RMSNorm").submodules
    model, attention, mlp = role.model, parts.self_attention.submodules, parts.mlp.submodules
    if role.transformer_engine:  # its norms and attention are slower than these
        from megatron.core.extensions import transformer_engine as te

        attention.linear_qkv = mlp.linear_fc1 = te.TEColumnParallelLinear
        attention.linear_proj = mlp.linear_fc2 = te.TERowParallelLinear
    parts.input_layernorm = parts.pre_mlp_layernorm = RMSNorm
    attention.core_attention, mlp.activation_func = PackedAttention, GatedActivation
    if model.family.qk_norm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    if model.latent:
        parts.self_attention = ModuleSpec(LatentAttention, params={"latent": model.latent})
    if model.moe and index in model.expert_layers:
        shared = MLPSubmodules(
            ColumnParallelLinear, activation_func=GatedActivation, linear_fc2=RowParallelLinear
        )
        experts = MoESubmodules(
            experts=Experts,
            shared_experts=ModuleSpec(SharedExpertMLP, submodules=shared),
            router=partial(Router, model.moe),
        )
        parts.mlp = ModuleSpec(MoELayer, submodules=experts)
    # Megatron recomputes around a layer, where FSDP would take it for another forward pass.
    settings = {"built": built, "recompute": role.recompute and role.strategy == "fsdp2"}
    return ModuleSpec(Layer, params=settings, submodules=parts)
