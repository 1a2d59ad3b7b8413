"""Builds transformers' own vision tower on parameters that the trainer or generation gives it."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AutoConfig, AutoModel, GradientCheckpointingLayer

from hybrid3d.models.lora import A
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.vision import TOWER
from hybrid3d.models.weights import Shape
from hybrid3d.vision import attention

AttentionInterface.register(attention.NAME, attention.attend_in_windows)


class TowerAdapter:
    """Adds a LoRA adapter's output to a plain linear layer's, as a forward hook."""

    def __init__(self, scale: float) -> None:
        self.enabled = True
        self._scale = scale

    def __call__(self, linear: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if not self.enabled:
            return output
        narrow = F.linear(inputs[0], linear.lora_A)
        return output.add(F.linear(narrow, linear.lora_B), alpha=self._scale)


class Tower(nn.Module):
    """Turns the processor's tensors into embeddings for the text model.

    `parameter` returns the parameter of a name and a shape in the model's spec.
    """

    def __init__(
        self,
        model: ModelSpec,
        parameter: Callable[[str, Shape], nn.Parameter],
        device: torch.device,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        assert model.tower
        self._tile_axis = model.tower.tile_axis
        self._deepstack = model.tower.deepstack
        self._device = device
        self.model = _without_parameters(model, device)
        self.adapters: list[TowerAdapter] = []
        for weight in model.tower_weights():
            (shape,) = weight.parts.values()
            path, _, name = weight.megatron.removeprefix(TOWER).rpartition(".")
            module = self.get_submodule(path)
            setattr(module, name, parameter(weight.megatron, shape))
            if model.lora and weight.megatron.endswith(A):
                self.adapters.append(TowerAdapter(model.lora.scale))
                module.register_forward_hook(self.adapters[-1])
        if recompute:
            for layer in self.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
        self.eval()

    def forward(self, images: Sequence[Mapping[str, Tensor]]) -> Tensor:
        """Return a row for each token of the images: its embedding, and then DeepStack's."""
        inputs = {}
        for name in images[0]:
            parts = [each[name].to(self._device, non_blocking=True) for each in images]
            inputs[name] = torch.cat(parts, self._tile_axis)
        outputs = self.model.get_image_features(**inputs, return_dict=True)
        levels = [outputs.pooler_output]
        if self._deepstack:
            levels += outputs.deepstack_features
        return torch.cat([_rows(level) for level in levels], dim=1)


def embed_patches_without_cudnn(model: nn.Module) -> None:
    """Compute Qwen's patch embedding as a matrix product, as vLLM does.

    Its kernel covers a whole patch, and some releases of cuDNN take seconds for that in bf16.
    """
    for module in model.modules():
        if isinstance(module, nn.Conv3d):
            vars(module)["forward"] = partial(_embed_patches, module)


def _embed_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    return F.linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    joined = features if isinstance(features, Tensor) else torch.cat(list(features))
    return joined.flatten(0, -2)


def _without_parameters(model: ModelSpec, device: torch.device) -> Any:
    """Return transformers' multimodal model with only its tower, and only its buffers allocated."""
    assert model.tower
    config = AutoConfig.for_model(**deepcopy(model.config))
    config.text_config.num_hidden_layers = 0
    config.vision_config.vision_use_head = False  # Nothing reads SigLIP's pooled output.
    config.vision_config.attention_dropout = 0.0
    with torch.device("meta"):
        whole = AutoModel.from_config(config, attn_implementation="sdpa", dtype=torch.float32)
    for name, _ in list(whole.named_children()):
        if name not in model.tower.modules:
            delattr(whole, name)
    for module in whole.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty_like(buffer, device=device))
    whole.initialize_weights()  # This computes the buffers, which are in no file.
    shapes = {f"model.{name}": tuple(each.shape) for name, each in whole.named_parameters()}
    if different := shapes.items() ^ model.tower.tensors.shapes.items():
        raise RuntimeError(f"transformers and the model's spec disagree on {min(different)}")
    if model.tower.rope_axes:  # Qwen's towers
        whole.visual.config._attn_implementation_internal = attention.NAME
        embed_patches_without_cudnn(whole)
    return whole
