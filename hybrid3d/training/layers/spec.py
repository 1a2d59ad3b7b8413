"""Translates the layers of a `ModelSpec` into megatron-core's layer specs and config options."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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
from hybrid3d.models.attention import AttentionConfig, MLAConfig
from hybrid3d.models.layer import Sublayer
from hybrid3d.models.mlp import DenseMLPConfig, MoEConfig
from hybrid3d.training.layers.mla import MultiLatentAttention
from hybrid3d.training.layers.moe import Experts, Router
from hybrid3d.training.layers.transformer import (
    GatedActivation,
    PackedAttention,
    PackedSelfAttention,
    RMSNorm,
)


class Layer(TransformerLayer):
    """Extends Megatron's layer with routing replay, and with recomputation that suits FSDP.

    `routing_index` is the layer's position among the model's expert layers, or None if it is
    dense. `built` is called with the finished layer before the next one is allocated.
    """

    def __init__(
        self,
        built: Callable[[nn.Module], None],
        recompute: bool,
        routing_index: int | None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._recompute, self._routing_index = recompute, routing_index
        built(self)

    def forward(self, hidden_states: Tensor, **options: Any) -> Any:
        run: Any = partial(self._forward, **options)
        if self._recompute and torch.is_grad_enabled():
            return checkpoint(run, hidden_states, use_reentrant=False, early_stop=False)
        return run(hidden_states)

    def _forward(self, hidden_states: Tensor, **options: Any) -> Any:
        """Give the router the experts that generation chose, if there are any, and run the layer.

        A recomputation does both again, since other micro-batches may have used the router since.
        """
        routing = options["packed_seq_params"].routing
        if routing and self._routing_index is not None:
            self.mlp.router.replayed = routing[self._routing_index]
        return super().forward(hidden_states, **options)


class MegatronSublayer(NamedTuple):
    """The megatron-core spec of an attention or MLP module, and the config options it needs."""

    module: ModuleSpec
    options: dict[str, Any]  # for TransformerConfig


def _default_submodules() -> Any:
    return get_gpt_layer_local_spec(normalization="RMSNorm").submodules


def _linear_classes(role: Role) -> tuple[type, type]:
    """Return the column-parallel and row-parallel linear classes that a role trains with."""
    if role.transformer_engine:  # only for these: its norms and attention are slower than ours
        from megatron.core.extensions import transformer_engine as te

        return te.TEColumnParallelLinear, te.TERowParallelLinear
    return ColumnParallelLinear, RowParallelLinear


def _attention(attention: AttentionConfig, role: Role) -> MegatronSublayer:
    module = _default_submodules().self_attention
    module.module, parts = PackedSelfAttention, module.submodules
    parts.linear_qkv, parts.linear_proj = _linear_classes(role)
    parts.core_attention = PackedAttention
    if attention.qk_norm:
        parts.q_layernorm = parts.k_layernorm = RMSNorm
    options = {
        "num_attention_heads": attention.num_attention_heads,
        "num_query_groups": attention.num_key_value_heads,
        "kv_channels": attention.head_dim,
        "qk_layernorm": attention.qk_norm,
        "add_qkv_bias": attention.qkv_bias,
    }
    return MegatronSublayer(module, options)


def _mla(mla: MLAConfig, role: Role) -> MegatronSublayer:
    options = {"num_attention_heads": mla.num_attention_heads, "kv_channels": mla.qk_head_dim}
    return MegatronSublayer(ModuleSpec(MultiLatentAttention, params={"mla": mla}), options)


def _dense_mlp(mlp: DenseMLPConfig, role: Role) -> MegatronSublayer:
    module = _default_submodules().mlp
    module.submodules.linear_fc1, module.submodules.linear_fc2 = _linear_classes(role)
    module.submodules.activation_func = GatedActivation
    return MegatronSublayer(module, {"ffn_hidden_size": mlp.intermediate_size})


def _moe(moe: MoEConfig, role: Role) -> MegatronSublayer:
    shared = MLPSubmodules(
        ColumnParallelLinear, activation_func=GatedActivation, linear_fc2=RowParallelLinear
    )
    parts = MoESubmodules(
        experts=Experts,
        shared_experts=ModuleSpec(SharedExpertMLP, submodules=shared),
        router=partial(Router, moe),
    )
    options = {
        "num_moe_experts": moe.num_experts,
        "moe_ffn_hidden_size": moe.intermediate_size,
        "moe_shared_expert_intermediate_size": moe.shared_intermediate_size or None,
        "moe_router_topk": moe.top_k,
        "moe_router_pre_softmax": True,  # or a top k of 1 is refused; our router ignores it
        "moe_token_dispatcher_type": "alltoall",
        "expert_model_parallel_size": role.layout.ep,
        "expert_tensor_parallel_size": role.layout.expert_tp,
    }
    return MegatronSublayer(ModuleSpec(MoELayer, submodules=parts), options)


SUBLAYERS: dict[type[Sublayer], Callable[[Any, Role], MegatronSublayer]] = {
    AttentionConfig: _attention,
    MLAConfig: _mla,
    DenseMLPConfig: _dense_mlp,
    MoEConfig: _moe,
}


def _translate(sublayer: Sublayer, role: Role) -> MegatronSublayer:
    return SUBLAYERS[type(sublayer)](sublayer, role)


def layer_options(role: Role) -> dict[str, Any]:
    """Return the `TransformerConfig` options that the model's attention and MLP modules need.

    Megatron has one config for all layers, so this raises if two layers need different values.
    """
    options: dict[str, Any] = {}
    for layer in role.model.layer_counts:
        for sublayer in layer.mixer, layer.mlp:
            for name, value in _translate(sublayer, role).options.items():
                if options.setdefault(name, value) != value:
                    raise NotImplementedError(f"Megatron needs the same {name} in every layer")
    return options


def layer_spec(role: Role, index: int, built: Callable[[nn.Module], None]) -> ModuleSpec:
    """Return the megatron-core spec from which the model's layer with this index is built."""
    layer, expert_layers = role.model.layers[index], role.model.expert_layers
    parts = _default_submodules()
    parts.input_layernorm = parts.pre_mlp_layernorm = RMSNorm
    parts.self_attention = _translate(layer.mixer, role).module
    parts.mlp = _translate(layer.mlp, role).module
    settings = {
        "built": built,
        # Megatron recomputes around a layer, where FSDP would take it for another forward pass.
        "recompute": role.recompute and role.strategy == "fsdp2",
        "routing_index": expert_layers.index(index) if index in expert_layers else None,
    }
    return ModuleSpec(Layer, params=settings, submodules=parts)
