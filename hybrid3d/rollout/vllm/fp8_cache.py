"""Makes vLLM's prefill write the FP8 cache in our format, and fits that to the current weights.

vLLM's own scales are 1, or a checkpoint's. Here the first pass after each switch sets them, layer
by layer, before anything is cached. They then hold until the cache is dropped at the next switch.
"""

from typing import Any

import torch
from torch import Tensor

from hybrid3d.kernels.decode.fp8 import Fp8Format, at_later_positions, hadamard_matrix, scale_for
from hybrid3d.models.attention import AttentionConfig
from hybrid3d.models.rope import RopeConfig
from hybrid3d.models.rope_table import frequencies_of
from hybrid3d.models.spec import ModelSpec
from hybrid3d.rollout.vllm.internals import Internals


class Fp8Layer:
    """Changes the queries and keys that one of vLLM's `Attention` layers is called with."""

    def __init__(
        self, attention: Any, rope: RopeConfig, reach: int, dtype: torch.dtype, positions: Tensor
    ) -> None:
        """A sequence has at most `reach` tokens. `positions` is vLLM's buffer for each pass's."""
        self._attention = attention
        self._reach = reach
        self._positions = positions
        device = attention._k_scale.device
        self._frequencies = frequencies_of(rope)[0].to(device)
        self.format = Fp8Format(
            key_mean=torch.zeros(attention.num_kv_heads, attention.head_size, device=device),
            balance=torch.ones(attention.num_kv_heads, attention.head_size, device=device),
            hadamard=hadamard_matrix(attention.head_size).to(device, dtype),
            key_scale=attention._k_scale,
            value_scale=attention._v_scale,
        )
        self.is_fitted = False
        attention.register_forward_pre_hook(self._before_attention)

    def forget_scales(self) -> None:
        """Let the next pass set the scales. The cache must be empty."""
        self.is_fitted = False

    def _before_attention(self, _: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        queries, keys, values = inputs
        queries = queries.unflatten(1, (-1, self._attention.head_size))
        keys = keys.unflatten(1, (-1, self._attention.head_size))
        if not self.is_fitted:
            self._fit(queries, keys, values)
        queries, keys = self.format.mixed(queries, keys)
        return queries.flatten(1), keys.flatten(1), values

    def _fit(self, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        centers = not self._attention.has_sink  # A sink's logit would not shift with the scores.
        later_queries = at_later_positions(queries, self._frequencies, self._reach)
        later_keys = at_later_positions(keys, self._frequencies, self._reach)
        self.format.fit_channels(later_queries, later_keys, centers)
        mixed_queries, mixed_keys = self.format.mixed(queries, keys)
        # A pass of a few tokens says little of their spread, so the keys' own size counts too.
        uncentered = self.format.mixed_in_fp32(keys)
        key_scale = torch.maximum(scale_for(mixed_keys), scale_for(uncentered))
        scales = {"q": scale_for(mixed_queries), "k": key_scale, "v": scale_for(values)}
        for name, scale in scales.items():
            getattr(self._attention, f"_{name}_scale").copy_(scale)
            # FlashAttention 4 ignores the tensor while this copy on the host is 1.
            setattr(self._attention, f"_{name}_scale_float", scale.item())
        if centers:
            # Most heads attend much to the first token, which a chat template gives all prompts.
            self.format.make_exact(keys[self._positions[: len(keys)].argmin()])
        self.is_fitted = True


def fp8_layers(
    internals: Internals, model: ModelSpec, reach: int, dtype: torch.dtype
) -> dict[int, Fp8Layer]:
    """Hook each of vLLM's attention layers, and return them by their indices."""
    positions = internals.runner.input_buffers.positions
    layers = {}
    for index, attention in internals.attention_layers().items():
        spec = model.layers[index].mixer
        assert isinstance(spec, AttentionConfig)
        layers[index] = Fp8Layer(attention, spec.rope, reach, dtype, positions)
    return layers
