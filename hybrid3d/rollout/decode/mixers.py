"""The decode step's token mixers. Each takes normed hidden states, and returns partial sums."""

from typing import NamedTuple

from torch import Tensor

from hybrid3d.kernels.decode import step as kernels
from hybrid3d.kernels.decode.attention import Scoring, Work
from hybrid3d.kernels.decode.delta_net import DeltaNetWeights, States, delta_net
from hybrid3d.kernels.decode.fp8 import FP8, Fp8Format
from hybrid3d.kernels.decode.kv_cache import QKNorm, Rows
from hybrid3d.models.attention import AttentionConfig
from hybrid3d.models.delta_net import GatedDeltaNetConfig
from hybrid3d.models.layer import NormConfig
from hybrid3d.rollout.decode.shards import Shards


class KVCache(NamedTuple):
    """Holds what an attention layer reads besides its weights. Only the contents ever change."""

    blocks: Tensor  # [blocks, KV heads, block size, 2 × head_dim]
    fp8: Fp8Format | None
    rope_table: Tensor
    rows: Rows
    work: Work
    window: int | None  # that of `work`


class StateCache(NamedTuple):
    """Holds the same for a recurrent layer."""

    states: States
    rows: Rows


def own_heads(spec: AttentionConfig, tp: int) -> tuple[int, int, int]:
    """Return a TP rank's numbers of query heads and KV heads, and their size."""
    return spec.num_attention_heads // tp, max(1, spec.num_key_value_heads // tp), spec.head_dim


class Attention:
    def __init__(
        self, spec: AttentionConfig, norm: NormConfig, shards: Shards, path: str, cache: KVCache
    ) -> None:
        self._tp = shards.tp
        heads, kv_heads, self._head_dim = own_heads(spec, shards.tp.world_size)
        blocks = cache.blocks
        if (blocks.shape[1], blocks.shape[3], blocks.stride(3)) != (kv_heads, 2 * spec.head_dim, 1):
            raise RuntimeError(f"vLLM's KV cache has an unknown layout: {tuple(blocks.shape)}")
        self._cache = cache._replace(blocks=blocks.view(FP8)) if cache.fp8 else cache
        self._gates = heads if spec.output_gate else 0
        self._qkv = shards.linear(f"{path}.qkv_proj")
        self._output = shards.linear(f"{path}.o_proj")
        self._qk_norm = QKNorm()
        if spec.qk_norm:
            q_weight = shards.tensor(f"{path}.q_norm.weight")
            k_weight = shards.tensor(f"{path}.k_norm.weight")
            self._qk_norm = QKNorm(q_weight, k_weight, norm.eps, norm.zero_centered)
        sinks = shards.tensor(f"{path}.sinks") if spec.sinks else None
        self._scoring = Scoring(spec.softmax_scale, cache.window, sinks)

    def __call__(self, x: Tensor, width: int) -> Tensor:
        blocks, fp8, rope_table, rows, work, _ = self._cache
        qkv = self._qkv.partial_sums(x)
        queries = kernels.rotate_and_store(
            qkv, rope_table, self._qk_norm, rows, blocks, fp8, self._gates
        )
        gates = None
        if self._gates:  # Each follows its query.
            gates = qkv.unflatten(2, (-1, self._head_dim))[:, :, 1 : 2 * self._gates : 2]
        value_scale = fp8.value_scale if fp8 else None
        output = kernels.attend(
            queries, blocks, rows, work, self._scoring, width, value_scale, gates
        )
        return self._output.row_parallel(output, self._tp)


class GatedDeltaNet:
    def __init__(
        self,
        spec: GatedDeltaNetConfig,
        norm: NormConfig,
        shards: Shards,
        path: str,
        cache: StateCache,
    ) -> None:
        self._tp = shards.tp
        self._cache = cache
        tp = shards.tp.world_size
        history, recurrent = cache.states
        history_shape = spec.conv_kernel_dim - 1, sum(spec.qkv_sizes) // tp
        state_shape = spec.num_value_heads // tp, spec.value_head_dim, spec.key_head_dim
        shapes = history.shape[1:], recurrent.shape[1:]
        if shapes != (history_shape, state_shape) or not recurrent[0].is_contiguous():
            raise RuntimeError(f"vLLM's recurrent states have an unknown layout: {shapes}")
        self._qkvz = shards.linear(f"{path}.in_proj_qkvz")
        self._ba = shards.linear(f"{path}.in_proj_ba")
        self._output = shards.linear(f"{path}.out_proj")
        self._weights = DeltaNetWeights(
            filters=shards.tensor(f"{path}.conv1d.weight"),
            a_log=shards.tensor(f"{path}.A_log"),
            dt_bias=shards.tensor(f"{path}.dt_bias"),
            norm=shards.tensor(f"{path}.norm.weight"),
            eps=norm.eps,
            groups=spec.num_attention_heads // tp if spec.interleaved else 1,
        )

    def __call__(self, x: Tensor, width: int) -> Tensor:
        assert width == 1, "a state cannot take back a wrong draft"
        qkvz, ba = self._qkvz.partial_sums_beside(self._ba, x)
        output = delta_net(qkvz, ba, self._weights, self._cache.rows, self._cache.states)
        return self._output.row_parallel(output, self._tp)
