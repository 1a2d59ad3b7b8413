"""Describes Gated DeltaNet, a token mixer with a recurrent state in place of a KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import lcm

from hybrid3d.models.layer import Mixer
from hybrid3d.models.weights import ModulePath, Shape, Weight


@dataclass(frozen=True)
class GatedDeltaNetConfig(Mixer):
    """Describes a short convolution over Q, K and V, the gated delta rule, and a gated norm.

    Besides Q, K and V the input gives Z, which gates the output, and for each value head B and A,
    from which the strength of the state's update and its decay are made.
    """

    num_attention_heads: int  # of queries and keys
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_dim: int
    # The projections' rows are ordered by key head, as in Qwen3-Next, and not by Q, K, V and Z.
    interleaved: bool

    rope = None
    hf_name = "linear_attn"
    needs_sequence_parallel = True

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        key_size = self.num_attention_heads * self.key_head_dim
        return key_size, key_size, self.num_value_heads * self.value_head_dim

    @property
    def _state_size(self) -> int:
        return self.num_value_heads * self.key_head_dim * self.value_head_dim

    def weights(self, path: ModulePath, hidden_size: int) -> Iterator[Weight]:
        sections, heads = self.qkv_sizes, self.num_value_heads
        qkv_size, value_size = sum(sections), sections[2]
        if self.interleaved:
            rows = qkv_size + value_size
            yield path.weight("in_proj_qkvz", "in_proj_qkvz", "rows", rows, hidden_size)
            yield path.weight("in_proj_ba", "in_proj_ba", "rows", 2 * heads, hidden_size)
        else:
            qkvz: dict[str, Shape] = {
                "in_proj_qkv": (qkv_size, hidden_size),
                "in_proj_z": (value_size, hidden_size),
            }
            fused = path.fused_weight("in_proj_qkvz", "in_proj_qkvz", "rows", qkvz)
            yield fused._replace(sections=sections)
            ba = dict.fromkeys(["in_proj_b", "in_proj_a"], (heads, hidden_size))
            yield path.fused_weight("in_proj_ba", "in_proj_ba", "rows", ba)
        shape = qkv_size, 1, self.conv_kernel_dim
        yield path.parameter("conv1d", "conv1d.weight", "rows", *shape)._replace(sections=sections)
        yield path.parameter("dt_bias", "dt_bias", "rows", heads)
        yield path.parameter("A_log", "A_log", "rows", heads)
        yield path.weight("norm", "norm", "none", self.value_head_dim)
        yield path.weight("linear_proj", "out_proj", "columns", hidden_size, value_size)

    def mixing_flops(self, tokens: int, squared_lengths: int) -> int:
        """Count the recurrence's three products with the state, and the convolution."""
        return tokens * (6 * self._state_size + 2 * sum(self.qkv_sizes) * self.conv_kernel_dim)

    def cached_per_token(self, tp: int) -> int:
        return 0

    def state_bytes(self, tp: int, item_bytes: int) -> int:
        convolution = sum(self.qkv_sizes) * (self.conv_kernel_dim - 1)
        return (4 * self._state_size + item_bytes * convolution) // tp

    def exchanged_per_token(self, ranks: int) -> int:
        key_size = lcm(self.num_attention_heads, ranks) * self.key_head_dim
        return 2 * key_size + 2 * self.qkv_sizes[2]

    def saved_per_token(self, hidden_size: int) -> int:
        return 2 * sum(self.qkv_sizes) + 5 * self.qkv_sizes[2]

    def saved_for_prefix(self, tokens: int, branches: int) -> int:
        """Count a shared prefix's own pass, and the fp32 state at the start of each run."""
        return tokens * sum(self.qkv_sizes) + (1 + branches) * 2 * self._state_size
