"""Translates the layers of a `ModelSpec` into megatron-core's layer specs and config options."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import nn

from hybrid3d.job.role import Role
from hybrid3d.models.attention import AttentionConfig, MLAConfig
from hybrid3d.models.delta_net import GatedDeltaNetConfig
from hybrid3d.models.layer import Sublayer
from hybrid3d.models.mlp import ClampedMoEConfig, DenseMLPConfig, MoEConfig
from hybrid3d.training.layers.attention import PackedSelfAttention
from hybrid3d.training.layers.delta_net import GatedDeltaNet
from hybrid3d.training.layers.gated_mlp import GateAndUpLinear
from hybrid3d.training.layers.layer import Layer
from hybrid3d.training.layers.mla import MultiLatentAttention
from hybrid3d.training.layers.moe import ClampedExperts, Experts, Router
from hybrid3d.training.layers.transformer import GeGluActivation, RMSNorm, SwiGluActivation

ACTIVATIONS = {"swiglu": SwiGluActivation, "geglu": GeGluActivation}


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
    parts.core_attention, module.params = IdentityOp, module.params | {"attention": attention}
    options = {
        "num_attention_heads": attention.num_attention_heads,
        "num_query_groups": attention.num_key_value_heads,
        "kv_channels": attention.head_dim,
        "qk_layernorm": bool(attention.qk_norm),  # which has their gradients summed over TP
        "attention_output_gate": attention.output_gate,
        "add_qkv_bias": attention.qkv_bias,
    }
    return MegatronSublayer(module, options)


def _mla(mla: MLAConfig, role: Role) -> MegatronSublayer:
    options = {"num_attention_heads": mla.num_attention_heads, "kv_channels": mla.qk_head_dim}
    return MegatronSublayer(ModuleSpec(MultiLatentAttention, params={"mla": mla}), options)


def _delta_net(mixer: GatedDeltaNetConfig, role: Role) -> MegatronSublayer:
    settings = {"mixer": mixer, "linear_classes": _linear_classes(role)}
    return MegatronSublayer(ModuleSpec(GatedDeltaNet, params=settings), {})


def _dense_mlp(mlp: DenseMLPConfig, role: Role) -> MegatronSublayer:
    module = _default_submodules().mlp
    parts = module.submodules
    parts.linear_fc1, parts.linear_fc2 = _linear_classes(role)
    parts.activation_func = ACTIVATIONS[mlp.activation]
    is_plain = not (mlp.bias or role.transformer_engine)
    if is_plain and mlp.activation == "swiglu" and role.layout.tp == 1:
        parts.linear_fc1 = GateAndUpLinear
        parts.activation_func = IdentityOp
    options = {"ffn_hidden_size": mlp.intermediate_size, "add_bias_linear": mlp.bias}
    return MegatronSublayer(module, options)


def _moe(moe: MoEConfig, role: Role) -> MegatronSublayer:
    shared = MLPSubmodules(
        ColumnParallelLinear, activation_func=SwiGluActivation, linear_fc2=RowParallelLinear
    )
    parts = MoESubmodules(
        experts=ClampedExperts if isinstance(moe, ClampedMoEConfig) else Experts,
        shared_experts=ModuleSpec(SharedExpertMLP, submodules=shared),
        router=partial(Router, moe),
    )
    options = {
        "num_moe_experts": moe.num_experts,
        "moe_ffn_hidden_size": moe.intermediate_size,
        "moe_shared_expert_intermediate_size": moe.shared_intermediate_size or None,
        "moe_shared_expert_gate": moe.shared_gate,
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
    GatedDeltaNetConfig: _delta_net,
    DenseMLPConfig: _dense_mlp,
    MoEConfig: _moe,
    ClampedMoEConfig: _moe,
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
    parts.input_layernorm = RMSNorm if layer.input_norm else IdentityOp
    parts.pre_mlp_layernorm = RMSNorm if layer.pre_mlp_norm else IdentityOp
    parts.self_attention = _translate(layer.mixer, role).module
    parts.mlp = _translate(layer.mlp, role).module
    settings = {
        "built": built,
        "post_norms": bool(layer.post_norm),
        # Megatron recomputes around a layer, where FSDP would take it for another forward pass.
        "recompute": role.recompute and role.strategy == "fsdp2",
        "routing_index": expert_layers.index(index) if index in expert_layers else None,
    }
    return ModuleSpec(Layer, params=settings, submodules=parts)
