"""One decode step of a model, built from its `ModelSpec`, on our weights and vLLM's cache.

Prefill stays vLLM's. The kernels fuse what vLLM launches separately, start while their
predecessors finish, and read a group's prompt once for all of its responses.
`job/decoding.py` says which models it computes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid3d.kernels.decode.step import add_and_norm
from hybrid3d.models.attention import AttentionConfig
from hybrid3d.models.delta_net import GatedDeltaNetConfig
from hybrid3d.models.layer import LayerSpec, NormConfig, layer_path, mlp_path
from hybrid3d.models.mlp import DenseMLPConfig, MoEConfig
from hybrid3d.models.spec import ModelSpec
from hybrid3d.rollout.decode.mixers import Attention, GatedDeltaNet, KVCache, StateCache
from hybrid3d.rollout.decode.mlps import DenseMLP, Experts, VllmExperts
from hybrid3d.rollout.decode.shards import Shards


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    zero_centered: bool


class Layer(NamedTuple):
    """Holds one decoder layer. The weights of the norms after its blocks are None without those."""

    input_norm: Norm
    mixer: Callable[[Tensor, int], Tensor]
    post_mixer_weight: Tensor | None
    pre_mlp_norm: Norm
    mlp: Callable[[Tensor], Tensor]
    post_mlp_weight: Tensor | None


class DecodeStep:
    """Adds one token per row to the caches, and returns the final hidden states."""

    def __init__(
        self,
        model: ModelSpec,
        shards: Shards,
        caches: Sequence[KVCache | StateCache],
        experts: Mapping[int, VllmExperts],
    ) -> None:
        """`caches` has one for each layer, and `experts` goes by the indices of its layers."""
        self._shards = shards
        self._experts = experts
        self._layers = [self._layer(i, spec, caches[i]) for i, spec in enumerate(model.layers)]
        self._final_norm = self._norm("model.norm", model.final_norm)
        if unused := shards.unused_adapters:
            raise RuntimeError(f"the decode step would ignore the adapters of {[*unused]}")

    def __call__(self, embeddings: Tensor, width: int) -> Tensor:
        """Each sequence has `width` neighbouring rows: its last token, and then its drafts."""
        residual = torch.zeros_like(embeddings)
        sums = embeddings[None]  # Each block's output is partial sums, [splits, rows, hidden].
        post_weight = None
        for layer in self._layers:
            x = add_and_norm(sums, residual, *layer.input_norm, post_weight)
            sums = layer.mixer(x, width)
            x = add_and_norm(sums, residual, *layer.pre_mlp_norm, layer.post_mixer_weight)
            sums = layer.mlp(x)
            post_weight = layer.post_mlp_weight
        return add_and_norm(sums, residual, *self._final_norm, post_weight)

    def _layer(self, index: int, spec: LayerSpec, cache: KVCache | StateCache) -> Layer:
        assert spec.input_norm and spec.pre_mlp_norm
        path = layer_path(index).hf
        post_mixer_weight = post_mlp_weight = None
        if spec.post_norm:
            post_mixer_weight = self._shards.tensor(f"{path}.post_attention_layernorm.weight")
            post_mlp_weight = self._shards.tensor(f"{path}.post_feedforward_layernorm.weight")
        return Layer(
            input_norm=self._norm(f"{path}.input_layernorm", spec.input_norm),
            mixer=self._mixer(f"{path}.{spec.mixer.hf_name}", spec, cache),
            post_mixer_weight=post_mixer_weight,
            pre_mlp_norm=self._norm(f"{path}.{spec.pre_mlp_norm_name}", spec.pre_mlp_norm),
            mlp=self._mlp(index, spec),
            post_mlp_weight=post_mlp_weight,
        )

    def _mixer(
        self, path: str, spec: LayerSpec, cache: KVCache | StateCache
    ) -> Attention | GatedDeltaNet:
        assert spec.input_norm  # The mixer's own norms have its settings.
        if isinstance(cache, KVCache):
            assert isinstance(spec.mixer, AttentionConfig)
            return Attention(spec.mixer, spec.input_norm, self._shards, path, cache)
        assert isinstance(spec.mixer, GatedDeltaNetConfig)
        return GatedDeltaNet(spec.mixer, spec.input_norm, self._shards, path, cache)

    def _mlp(self, index: int, spec: LayerSpec) -> DenseMLP | Experts:
        path = mlp_path(index).hf
        if isinstance(spec.mlp, MoEConfig):
            return Experts(spec.mlp, self._shards, path, self._experts[index])
        assert isinstance(spec.mlp, DenseMLPConfig)
        return DenseMLP(spec.mlp, self._shards, path)

    def _norm(self, path: str, spec: NormConfig) -> Norm:
        return Norm(self._shards.tensor(f"{path}.weight"), spec.eps, spec.zero_centered)
