"""One rank's part of a model, as a megatron-core GPTModel that takes packed micro-batches."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hybrid3d.models.pieces import Slot
from hybrid3d.models.role import Role
from hybrid3d.models.shards import padded_vocabulary, stage_slots
from hybrid3d.training.experts import Experts, Router
from hybrid3d.training.heads import LogProbHead, ScalarHead
from hybrid3d.training.layers import GatedActivation, PackedAttention, PackedRow, RMSNorm
from hybrid3d.training.packing import MicroBatch

# Transformer Engine moves each norm into the linear layer after it.
TE_NAMES = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
}


def transformer_config(role: Role, dtype: torch.dtype) -> TransformerConfig:
    model, layout = role.model, role.layout
    stages = [["decoder"] * layers for layers in layout.stages]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    recompute = {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    }
    mixture = model.mixture and {
        "num_moe_experts": model.mixture.experts,
        "moe_ffn_hidden_size": model.ffn,
        "moe_router_topk": model.mixture.per_token,
        "moe_router_pre_softmax": not model.mixture.normalise,
        "moe_token_dispatcher_type": "alltoall",
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.expert_tp,
    }
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.ffn,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        qk_layernorm=model.family.qk_norm,
        gated_linear_unit=True,
        activation_func=F.silu,
        use_te_activation_func=True,  # that is, the one in the layer spec
        add_bias_linear=False,
        add_qkv_bias=model.family.qkv_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        perform_initialization=False,
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=role.parallel.sequence_parallel and layout.tp > 1,
        pipeline_model_parallel_size=layout.pp,
        pipeline_model_parallel_layout=stages if layout.pp > 1 else None,
        virtual_pipeline_model_parallel_size=layout.chunks if layout.chunks > 1 else None,
        # Interleaved at PP2, batched sends mix up the two directions, and gradients are wrong.
        batch_p2p_comm=layout.chunks == 1,
        # Losses come already divided, so neither the schedule nor DDP may divide again.
        calculate_per_token_loss=True,
        **(mixture or {}),
        fp8="hybrid" if role.fp8 else None,
        fp8_recipe="tensorwise",  # keeps no history, so a checkpoint needs none
        # Also has TE add to the gradient in every micro-batch, and keep nothing in the lent block.
        disable_parameter_transpose_cache=True,
        **(recompute if role.recompute else {}),
    )


def _block_spec(role: Role, stage: int) -> TransformerBlockSubmodules:
    if role.transformer_engine:
        layer = get_gpt_layer_with_transformer_engine_spec()
    else:
        layer = get_gpt_layer_local_spec(normalization="RMSNorm")
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = RMSNorm
    parts, attention = layer.submodules, layer.submodules.self_attention.submodules
    parts.mlp.submodules.activation_func = GatedActivation
    if role.model.mixture:
        parts.pre_mlp_layernorm = RMSNorm
        parts.mlp = ModuleSpec(MoELayer, submodules=MoESubmodules(experts=Experts, router=Router))
    attention.core_attention = PackedAttention
    if role.model.family.qk_norm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    layers = [layer] * role.layout.stages[stage]
    return TransformerBlockSubmodules(layer_specs=layers, layer_norm=RMSNorm)


def _rope(folder: Path, head_dim: int) -> tuple[Tensor, float]:
    """The frequencies, and the factor on cos and sin."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if (kind := config.rope_parameters["rope_type"]) != "default":
        return ROPE_INIT_FUNCTIONS[kind](config)
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    return 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0


class PackedModel(GPTModel):
    """One pipeline stage."""

    def __init__(
        self, role: Role, config: TransformerConfig, stage: int, device: torch.device
    ) -> None:
        model, layout = role.model, role.layout
        super().__init__(
            config,
            _block_spec(role, stage),
            vocab_size=padded_vocabulary(model, layout.tp),
            max_sequence_length=model.max_positions,
            pre_process=stage == 0,
            post_process=stage == len(layout.stages) - 1,
            vp_stage=stage // layout.pp if layout.chunks > 1 else None,
            share_embeddings_and_output_weights=model.tied,
            position_embedding_type="none",  # Megatron's rope ignores positions
        )
        # In the config this would ask for Apex, for an output layer that is replaced below.
        for module in self.decoder.modules():
            if hasattr(module, "fuse_wgrad_accumulation"):
                module.fuse_wgrad_accumulation = role.training is not None
        frequencies, self.rope_factor = _rope(role.folder, model.head_dim)
        self.frequencies = frequencies.to(device)
        self.output_layer: nn.Module
        if self.post_process and model.head == "scalar":
            self.output_layer = ScalarHead(config, self.tp_group)
        elif self.post_process:
            weight = self.output_layer.weight
            weight = self.shared_embedding_or_output_weight() if weight is None else weight
            self.output_layer = LogProbHead(
                weight, model.vocabulary, role.temperature, role.chunk_logits, config, self.tp_group
            )
        slots = stage_slots(model, layout, stage, torch.distributed.get_rank())
        self.slots = self._match(slots, layout.layers(stage).start)
        for parameter, slot in self.slots.items():
            parameter.data.zero_()  # padding, and tensors that the files may lack
            # Megatron sets this only while it draws random weights; its gradient norm relies on it.
            parameter.tensor_model_parallel = not slot.replicated  # type: ignore[attr-defined]

    def _match(self, slots: list[Slot], first_layer: int) -> dict[Tensor, Slot]:
        """Pair each parameter with its slot; one without a slot would never be loaded."""
        by_name = {slot.name: slot for slot in slots}
        matched = {}
        for name, parameter in self.named_parameters():
            name = re.sub(r"(?<=layers\.)\d+", lambda n: str(int(n[0]) + first_layer), name)
            for fused, own in TE_NAMES.items():
                name = name.replace(fused, own)
            if (slot := by_name.pop(name, None)) is None or slot.shape != parameter.shape:
                raise RuntimeError(f"Megatron's {name} {tuple(parameter.shape)} is not {slot}")
            matched[parameter] = slot
        if by_name:
            raise RuntimeError(f"Megatron lacks {', '.join(by_name)}")
        return matched

    def forget_batch(self) -> None:
        """Drop what Megatron keeps of the last micro-batch, which would stay in the lent block."""
        self.set_input_tensor(None)
        for layer in self.decoder.layers:
            if dispatcher := getattr(layer.mlp, "token_dispatcher", None):
                vars(dispatcher).update(dict.fromkeys(["probs", *dispatcher.cudagraph_attrs]))

    def forward(self, batch: MicroBatch) -> Tensor:
        """The head's outputs on the last stage, else hidden states for the next."""
        angles = batch.positions[:, None].float() * self.frequencies
        cos, sin = angles.cos() * self.rope_factor, angles.sin() * self.rope_factor
        row = PackedRow(runs=batch.attention, cos=cos, sin=sin)
        hidden = self.embedding(batch.ids[None], None) if self.pre_process else None
        hidden = self.decoder(hidden, attention_mask=None, packed_seq_params=row)
        return self.output_layer(hidden, batch) if self.post_process else hidden
