"""One decode step of a dense model, built from its `ModelSpec`, on our weights and vLLM's cache.

Prefill stays vLLM's. The kernels fuse what vLLM launches separately, start while their
predecessors finish, and read a group's prompt once for all of its responses.
`job/decoding.py` says which models it computes.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hybrid3d.kernels.decode import step as kernels
from hybrid3d.kernels.decode.attention import Work
from hybrid3d.kernels.decode.fp8 import FP8, Fp8Format
from hybrid3d.kernels.decode.kv_cache import QKNorm, Rows
from hybrid3d.kernels.decode.low_rank import LowRank, adapted_linear
from hybrid3d.kernels.swiglu import swiglu_fwd
from hybrid3d.models.attention import AttentionConfig
from hybrid3d.models.layer import NormConfig, layer_path
from hybrid3d.models.rope_table import rope_table
from hybrid3d.models.spec import ModelSpec

MAX_SPLIT_ROWS = 64  # With more rows, cuBLAS's products are faster.


class TPGroup(Protocol):
    world_size: int
    rank_in_group: int

    def all_reduce(self, tensor: Tensor) -> Tensor: ...


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    zero_centered: bool


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapter: LowRank | None


class Layer(NamedTuple):
    """Holds this rank's tensors of one decoder layer."""

    input_norm: Norm
    qkv: Linear
    qk_norm: QKNorm
    rope_table: Tensor
    cache: Tensor  # [blocks, KV heads, block size, 2 × head_dim]
    fp8: Fp8Format | None
    softmax_scale: float
    output: Linear
    pre_mlp_norm: Norm
    gate_up: Linear
    down: Linear


class DecodeStep:
    """Caches the keys and values of one token per row, and returns the final hidden states."""

    def __init__(
        self,
        model: ModelSpec,
        weights: Mapping[str, Tensor],
        adapters: Mapping[str, LowRank],
        caches: Sequence[Tensor],
        fp8_formats: Sequence[Fp8Format],
        tp: TPGroup,
        max_positions: int,
    ) -> None:
        """`weights` has this rank's generation shards, and `caches` a KV cache for each layer.

        If those are in FP8, each has its format in `fp8_formats`. `adapters` has the LoRA
        adapters, by the names of their layers.
        """
        self._fp8_formats = fp8_formats
        self._model = model
        self._weights = weights
        self._adapters = dict(adapters)
        self._tp = tp
        ropes = {layer.mixer.rope for layer in model.layers}
        self.rope_tables = {
            rope: rope_table(rope, max_positions, caches[0].device) for rope in ropes if rope
        }
        self.head_shape = self._own_heads()
        self._layers = [self._layer(index, caches[index]) for index in range(model.num_layers)]
        self._final_norm = self._norm("model.norm", model.final_norm)
        if self._adapters:
            raise RuntimeError(f"the decode step would ignore the adapters of {[*self._adapters]}")

    def __call__(self, embeddings: Tensor, rows: Rows, work: Work, width: int) -> Tensor:
        """Each sequence has `width` neighbouring rows: its last token, and then its drafts."""
        residual = torch.zeros_like(embeddings)
        sums = embeddings[None]  # Each block's output is partial sums, [splits, rows, hidden].
        for layer in self._layers:
            x = kernels.add_and_norm(sums, residual, *layer.input_norm)
            sums = self._attention(layer, x, rows, work, width)
            x = kernels.add_and_norm(sums, residual, *layer.pre_mlp_norm)
            sums = self._mlp(layer, x)
        return kernels.add_and_norm(sums, residual, *self._final_norm)

    def _attention(self, layer: Layer, x: Tensor, rows: Rows, work: Work, width: int) -> Tensor:
        qkv = _partial_sums(x, layer.qkv)
        cache, fp8 = layer.cache, layer.fp8
        queries = kernels.rotate_and_store(qkv, layer.rope_table, layer.qk_norm, rows, cache, fp8)
        value_scale = fp8.value_scale if fp8 else None
        attended = kernels.attend(
            queries, cache, rows, work, layer.softmax_scale, width, value_scale
        )
        return self._row_parallel(attended, layer.output)

    def _mlp(self, layer: Layer, x: Tensor) -> Tensor:
        if len(x) > MAX_SPLIT_ROWS:
            inner = swiglu_fwd(adapted_linear(x, *layer.gate_up))
        else:
            inner = kernels.gated_linear(x, layer.gate_up.weight, layer.gate_up.adapter)
        return self._row_parallel(inner, layer.down)

    def _row_parallel(self, x: Tensor, linear: Linear) -> Tensor:
        if self._tp.world_size == 1:
            return _partial_sums(x, linear)
        bias = linear.bias if self._tp.rank_in_group == 0 else None
        return self._tp.all_reduce(adapted_linear(x, linear.weight, bias, linear.adapter))[None]

    def _own_heads(self) -> tuple[int, int, int]:
        """Return this rank's numbers of query heads and KV heads, and their size."""
        attention = self._model.layers[0].mixer
        assert isinstance(attention, AttentionConfig)
        heads = attention.num_attention_heads // self._tp.world_size
        kv_heads = max(1, attention.num_key_value_heads // self._tp.world_size)
        return heads, kv_heads, attention.head_dim

    def _layer(self, index: int, cache: Tensor) -> Layer:
        spec = self._model.layers[index]
        path = layer_path(index).hf
        assert isinstance(spec.mixer, AttentionConfig) and spec.input_norm and spec.pre_mlp_norm
        _, kv_heads, head_dim = self.head_shape
        if (cache.shape[1], cache.shape[3], cache.stride(3)) != (kv_heads, 2 * head_dim, 1):
            raise RuntimeError(f"vLLM's KV cache has an unknown layout: {tuple(cache.shape)}")
        fp8 = self._fp8_formats[index] if self._fp8_formats else None
        qk_norm = QKNorm()
        if spec.mixer.qk_norm:
            qk_norm = QKNorm(
                self._weights[f"{path}.self_attn.q_norm.weight"],
                self._weights[f"{path}.self_attn.k_norm.weight"],
                spec.input_norm.eps,
            )
        return Layer(
            input_norm=self._norm(f"{path}.input_layernorm", spec.input_norm),
            qkv=self._linear(f"{path}.self_attn.qkv_proj"),
            qk_norm=qk_norm,
            rope_table=self.rope_tables[spec.mixer.rope],
            cache=cache.view(FP8) if fp8 else cache,
            fp8=fp8,
            softmax_scale=spec.mixer.softmax_scale,
            output=self._linear(f"{path}.self_attn.o_proj"),
            pre_mlp_norm=self._norm(f"{path}.post_attention_layernorm", spec.pre_mlp_norm),
            gate_up=self._linear(f"{path}.mlp.gate_up_proj"),
            down=self._linear(f"{path}.mlp.down_proj"),
        )

    def _norm(self, path: str, spec: NormConfig) -> Norm:
        return Norm(self._weights[f"{path}.weight"], spec.eps, spec.zero_centered)

    def _linear(self, path: str) -> Linear:
        weight = self._weights[f"{path}.weight"]
        bias = self._weights.get(f"{path}.bias")
        return Linear(weight, bias, self._adapters.pop(path, None))


def _partial_sums(x: Tensor, linear: Linear) -> Tensor:
    if len(x) > MAX_SPLIT_ROWS:
        return adapted_linear(x, *linear)[None]
    return kernels.split_linear(x, *linear)
