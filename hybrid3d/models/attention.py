"""Describes the kinds of attention: grouped-query attention and multi-head latent attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import lcm
from typing import Literal

from hybrid3d.models.layer import Mixer
from hybrid3d.models.rope import RopeConfig
from hybrid3d.models.weights import ModulePath, Weight

MLA_PREFILL_TOKENS = 2**16  # vLLM expands up to this many cached tokens to all heads at once


def _visible_pairs(tokens: int, squared_lengths: int, window: int | None) -> int:
    """Count a batch's pairs of a query and a key. With a window, lengths are taken as equal."""
    if not window or squared_lengths <= window * tokens:
        return squared_lengths // 2
    return tokens * window - (tokens * window) ** 2 // (2 * squared_lengths)


@dataclass(frozen=True)
class AttentionConfig(Mixer):
    """Describes causal multi-head or grouped-query attention with RoPE."""

    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope: RopeConfig
    softmax_scale: float
    sliding_window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "whole"] | None = None  # what an RMSNorm of Q and of K spans
    output_gate: bool = False  # q_proj also gives each head a sigmoid gate for its output
    sinks: bool = False  # each head has a learned logit that joins the softmax and has no value

    @property
    def _q_size(self) -> int:
        return self.num_attention_heads * self.head_dim

    @property
    def _kv_size(self) -> int:
        return self.num_key_value_heads * self.head_dim

    @property
    def _qkv_rows(self) -> dict[str, int]:
        q_rows = self._q_size * (1 + self.output_gate)
        return {"q_proj": q_rows, "k_proj": self._kv_size, "v_proj": self._kv_size}

    @property
    def qk_norm_sizes(self) -> tuple[int, int]:
        """Return the sizes of the weights of the norms of Q and of K."""
        whole = self.qk_norm == "whole"
        return (self._q_size, self._kv_size) if whole else (self.head_dim, self.head_dim)

    def mixing_flops(self, tokens: int, squared_lengths: int) -> int:
        return 4 * self._q_size * _visible_pairs(tokens, squared_lengths, self.sliding_window)

    def weights(self, path: ModulePath, hidden_size: int) -> Iterator[Weight]:
        yield self._qkv(path, "weight", hidden_size)
        if self.qkv_bias:
            yield self._qkv(path, "bias")
        if self.qk_norm:
            yield path.weight("q_layernorm", "q_norm", "none", self.qk_norm_sizes[0])
            yield path.weight("k_layernorm", "k_norm", "none", self.qk_norm_sizes[1])
        if self.sinks:
            yield path.parameter("sinks", "sinks", "rows", self.num_attention_heads)
        yield path.weight("linear_proj", "o_proj", "columns", hidden_size, self._q_size)
        if self.output_bias:
            yield path.bias("linear_proj", "o_proj", hidden_size)

    def _qkv(self, path: ModulePath, tensor: str, *columns: int) -> Weight:
        parts = {name: (rows, *columns) for name, rows in self._qkv_rows.items()}
        weight = path.fused_weight("linear_qkv", "qkv_proj", "heads", parts, tensor)
        return weight._replace(num_key_value_heads=self.num_key_value_heads)

    def cached_per_token(self, tp: int) -> int:
        return 2 * max(1, self.num_key_value_heads // tp) * self.head_dim

    def exchanged_per_token(self, ranks: int) -> int:
        return 2 * self._q_size + 2 * lcm(self.num_key_value_heads, ranks) * self.head_dim

    def saved_per_token(self, hidden_size: int) -> int:
        q, kv = self._q_size, self._kv_size
        return 2 * q + 3 * kv + (q + 2 * kv if self.qk_norm else 0) + 3 * q * self.output_gate

    def why_not_divisible(self, tp: int, generation: bool) -> str | None:
        rows, kv_heads = sum(self._qkv_rows.values()), self.num_key_value_heads
        if rows % tp and not generation:
            return f"does not divide the model's QKV rows ({rows})"
        if kv_heads % tp and tp % kv_heads:
            return f"neither divides the model's KV heads ({kv_heads}) nor is a multiple of them"
        return None


@dataclass(frozen=True)
class MLAConfig(Mixer):
    """Describes DeepSeek's multi-head latent attention, which caches one latent per token."""

    num_attention_heads: int
    q_lora_rank: int | None  # None: queries are projected straight from the hidden states
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int  # the last dimensions of a query or key, which alone are rotated
    v_head_dim: int
    rope: RopeConfig
    softmax_scale: float

    needs_sequence_parallel = True

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    def mixing_flops(self, tokens: int, squared_lengths: int) -> int:
        return self.num_attention_heads * (self.qk_head_dim + self.v_head_dim) * squared_lengths

    def weights(self, path: ModulePath, hidden_size: int) -> Iterator[Weight]:
        heads, latent_size = self.num_attention_heads, self.kv_lora_rank + self.qk_rope_head_dim
        q_size = heads * self.qk_head_dim
        if q_rank := self.q_lora_rank:
            parts = {
                "q_a_proj": (q_rank, hidden_size),
                "kv_a_proj_with_mqa": (latent_size, hidden_size),
            }
            yield path.fused_weight("down", "fused_qkv_a_proj", "none", parts)
            yield path.weight("q_norm", "q_a_layernorm", "none", q_rank)
            yield path.weight("q_up", "q_b_proj", "rows", q_size, q_rank)
        else:
            yield path.weight("down", "kv_a_proj_with_mqa", "none", latent_size, hidden_size)
            yield path.weight("q_up", "q_proj", "rows", q_size, hidden_size)
        yield path.weight("kv_norm", "kv_a_layernorm", "none", self.kv_lora_rank)
        kv_size = heads * (self.qk_nope_head_dim + self.v_head_dim)
        yield path.weight("kv_up", "kv_b_proj", "rows", kv_size, self.kv_lora_rank)
        yield path.weight("linear_proj", "o_proj", "columns", hidden_size, heads * self.v_head_dim)

    def cached_per_token(self, tp: int) -> int:
        return self.kv_lora_rank + self.qk_rope_head_dim  # every TP rank caches all of it

    def saved_per_token(self, hidden_size: int) -> int:
        return 5 * self.num_attention_heads * self.qk_head_dim

    def exchanged_per_token(self, ranks: int) -> int:
        return 4 * lcm(self.num_attention_heads, ranks) * self.qk_head_dim

    def prefill_workspace(self, tp: int) -> int:
        return MLA_PREFILL_TOKENS * 3 * self.num_attention_heads // tp * self.qk_head_dim
