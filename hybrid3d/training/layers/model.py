"""Builds a rank's part of a model as a megatron-core GPTModel that takes packed micro-batches."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hybrid3d.job.role import Role
from hybrid3d.models.layer import layer_path
from hybrid3d.models.pieces import ParamShard
from hybrid3d.models.rope_table import frequencies_of
from hybrid3d.models.shards import padded_vocab_size, stage_shards
from hybrid3d.parallel_state.world import World
from hybrid3d.training.activation_offload import offloaded_activations
from hybrid3d.training.layers.context_parallel import gather_outputs
from hybrid3d.training.layers.heads import LogProbHead, ScalarHead
from hybrid3d.training.layers.lora import add_adapters
from hybrid3d.training.layers.spec import layer_options, layer_spec
from hybrid3d.training.layers.transformer import PackedRow, RMSNorm
from hybrid3d.training.layers.vision import ImageEmbedding, build_tower
from hybrid3d.training.packing import MicroBatch


def transformer_config(role: Role, dtype: torch.dtype) -> TransformerConfig:
    """Translate a role's model, parallel layout and precision into megatron-core's config."""
    model, layout = role.model, role.layout
    stages = [["decoder"] * layers for layers in layout.stages]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    recompute = {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    }
    return TransformerConfig(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        **{"add_bias_linear": False} | layer_options(role),
        normalization="RMSNorm",
        layernorm_epsilon=model.final_norm.eps,
        layernorm_zero_centered_gamma=model.final_norm.zero_centered,
        gated_linear_unit=True,
        activation_func=F.silu,
        use_te_activation_func=True,  # that is, the one in the layer spec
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
        fp8="hybrid" if role.fp8 else None,
        fp8_recipe="tensorwise",  # keeps no history, so a checkpoint needs none
        # With this, Transformer Engine also accumulates the gradient in every micro-batch, and
        # keeps nothing in the memory that is lent to vLLM.
        disable_parameter_transpose_cache=True,
        **(recompute if role.recompute and role.strategy == "megatron" else {}),
    )


class _SparseEmbeddingGradient(TorchFunctionMode):
    """Makes the embedding's gradient sparse, so that no micro-batch writes a whole dense one."""

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is F.embedding and hasattr(arguments[1], "main_grad"):  # not under FSDP
            options = options | {"sparse": True}
        return function(*arguments, **options or {})


class PackedModel(GPTModel):
    """Runs one pipeline stage of a model on micro-batches of packed sequences.

    `built` is called with each layer before the next is allocated, so that FSDP can shard it.
    """

    def __init__(
        self,
        role: Role,
        config: TransformerConfig,
        stage: int,
        world: World,
        built: Callable[[nn.Module], None] = lambda layer: None,
    ) -> None:
        model, layout = role.model, role.layout
        shards = stage_shards(model, layout, stage, world.rank)
        adapters: list[Any] = []

        def finish(index: int, layer: nn.Module) -> None:
            if model.lora:
                prefix = f"{layer_path(index).megatron}."
                adapters.extend(add_adapters(layer, prefix, model.lora, shards))
            built(layer)

        layers = [layer_spec(role, i, partial(finish, i)) for i in layout.layers(stage)]
        super().__init__(
            config,
            TransformerBlockSubmodules(layer_specs=layers, layer_norm=RMSNorm),
            vocab_size=padded_vocab_size(model, layout.tp),
            max_sequence_length=model.max_positions,
            pre_process=stage == 0,
            post_process=stage == len(layout.stages) - 1,
            vp_stage=stage // layout.pp if layout.chunks > 1 else None,
            share_embeddings_and_output_weights=model.tied,
            position_embedding_type="none",  # Megatron's rope ignores positions
        )
        ropes = {r: frequencies_of(r) for layer in model.layer_counts if (r := layer.mixer.rope)}
        self._ropes = {r: (found.to(world.device), factor) for r, (found, factor) in ropes.items()}
        self._cp_group = world.cp_group(layout)  # Megatron takes these ranks for DP ranks.
        # Both libraries round this to the model's precision.
        self._embedding_scale = torch.tensor(
            model.embedding_scale, dtype=config.params_dtype
        ).item()
        self.output_layer: nn.Module
        if self.post_process and model.head != "tokens":
            self.output_layer = ScalarHead(config, self.tp_group, bias=model.head == "scalar")
        elif self.post_process:
            weight = self.output_layer.weight
            weight = self.shared_embedding_or_output_weight() if weight is None else weight
            self.output_layer = LogProbHead(weight, role, config, self.tp_group)
        self.images = None
        if model.tower and self.pre_process:
            self.tower = build_tower(role, config, world.device)
            self.images = ImageEmbedding(role, self.tower, config, self.tp_group)
            adapters += self.tower.adapters
        axes = model.tower.rope_axes if model.tower else ()
        self._rope_axes = torch.tensor(axes, dtype=torch.long, device=world.device)
        self._param_shards, self.adapters = shards, adapters
        self._first_layer, self._offloads = layout.layers(stage).start, role.offload_activations

    def param_shards(self) -> dict[Tensor, ParamShard]:
        """Map each parameter to a `ParamShard` that lists the Hugging Face tensor slices in it.

        Any mismatch with the model's spec raises, as such a parameter would never be loaded.
        """
        by_name, matched = {shard.name: shard for shard in self._param_shards}, {}
        for name, parameter in self.named_parameters():
            # Megatron numbers a stage's layers from 0, and the shards number them globally.
            name = re.sub(r"(?<=layers\.)\d+", lambda n: str(int(n[0]) + self._first_layer), name)
            shard = by_name.pop(name, None)
            if shard is None or shard.shape != parameter.shape:
                raise RuntimeError(f"Megatron's {name} {tuple(parameter.shape)} is not {shard}")
            matched[parameter] = shard
        if by_name:
            raise RuntimeError(f"Megatron lacks {', '.join(by_name)}")
        return matched

    def forget_batch(self) -> None:
        """Drop Megatron's references to the last micro-batch, so vLLM can reuse its memory."""
        self.set_input_tensor(None)
        for layer in self.decoder.layers:
            if dispatcher := getattr(layer.mlp, "token_dispatcher", None):
                vars(dispatcher).update(dict.fromkeys(["probs", *dispatcher.cudagraph_attrs]))

    def forward(self, batch: MicroBatch) -> Tensor:
        """Return the head's outputs on the last stage, and hidden states on any other."""
        cos_sin, routing, device = {}, {}, batch.ids.device
        positions = batch.positions[:, None]
        if batch.positions.dim() > 1:  # Under M-RoPE, each frequency follows one of three axes.
            positions = batch.positions[self._rope_axes].T.contiguous()
        for rope, (frequencies, factor) in self._ropes.items():
            angles = positions.float() * frequencies
            cos_sin[rope] = angles.cos() * factor, angles.sin() * factor
        if batch.routing is not None:  # sequence parallelism splits the tokens
            own = batch.routing.chunk(self.tp_group.size())[self.tp_group.rank()].to(device)
            routing = dict(zip(batch.routed_layers, own.unbind(1), strict=True))
        packed = PackedRow(
            runs=batch.attention,
            recurrence=batch.recurrence,
            cos_sin=cos_sin,
            routing=routing,
            ulysses_group=self._cp_group,
        )
        with _SparseEmbeddingGradient():
            hidden = self.embedding(batch.ids[None], None) if self.pre_process else None
        if hidden is not None and self._embedding_scale != 1:
            hidden = hidden * self._embedding_scale
        if hidden is not None and self.images:
            hidden, packed.deepstack = self.images(hidden, batch)
        if hidden is not None and self.adapters and torch.is_grad_enabled():
            hidden.requires_grad_()  # or else Megatron's recomputation would have no backward pass
        offloading = self._offloads and torch.is_grad_enabled()
        with offloaded_activations(device, self.post_process) if offloading else nullcontext():
            hidden = self.decoder(hidden, attention_mask=None, packed_seq_params=packed)
        if not self.post_process:
            return hidden
        return gather_outputs(self._cp_group, self.output_layer(hidden, batch), batch)
