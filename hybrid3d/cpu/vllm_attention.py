"""This is paged attention for vLLM in plain torch. It never reads a slot that was not written."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from hybrid3d.kernels.attention import attend_with_mask
from hybrid3d.kernels.decode.fp8 import FP8, to_fp8


class RequestGroup(NamedTuple):
    """Groups the requests that have equally many queries, so that one SDPA call serves them."""

    tokens: Tensor  # [requests, queries]
    slots: Tensor  # [requests, keys]. Shorter requests repeat their last slot as padding.
    distances: Tensor  # [requests, 1, queries, keys]: how far each key is before each query
    same_image: Tensor  # likewise: whether both are in one run of image tokens that see each other


class PlainMetadata(NamedTuple):
    new_slots: Tensor
    groups: list[RequestGroup]


class PlainMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, *rest: Any) -> None:
        super().__init__(kv_cache_spec, *rest)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> PlainMetadata:
        batch, size = common_attn_metadata, self.kv_cache_spec.block_size
        starts = batch.query_start_loc.long()
        groups = []
        for queries in starts.diff().unique().tolist():
            members = (starts.diff() == queries).nonzero()[:, 0]
            lengths = batch.seq_lens[members, None].long()
            keys = torch.arange(int(lengths.max()))
            held = torch.minimum(keys, lengths - 1)
            slots = batch.block_table_tensor[members].gather(1, held // size) * size + held % size
            distances = (lengths - queries + torch.arange(queries))[:, None, :, None] - keys
            same_image = torch.zeros_like(distances, dtype=torch.bool)
            for row, member in enumerate(members.tolist()):
                for first, last in (batch.mm_req_doc_ranges or {}).get(member, ()):
                    in_run = (first <= keys) & (keys <= last) & (keys < lengths[row])
                    same_image[row, 0] |= in_run[: lengths[row]][-queries:, None] & in_run
            tokens = starts[members, None] + torch.arange(queries)
            groups.append(RequestGroup(tokens, slots, distances, same_image))
        return PlainMetadata(batch.slot_mapping[: batch.num_actual_tokens], groups)


class PlainAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: None,
        sliding_window: int | None,
        *_: Any,
        sinks: Tensor | None = None,
        **__: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self._window, self._sinks = sliding_window, sinks

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        metadata: PlainMetadata | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if metadata is None:  # vLLM passes no metadata in a warm-up run.
            return output
        size = kv_cache.shape[2]  # The cache is [blocks, KV heads, block size, 2 × head size].
        written = (metadata.new_slots >= 0).nonzero()[:, 0]  # A dummy pass has no slots.
        new_slots = metadata.new_slots[written]
        in_fp8 = kv_cache.itemsize == 1
        if in_fp8:
            kv_cache = kv_cache.view(FP8)
            key = to_fp8(key, layer._k_scale)
            value = to_fp8(value, layer._v_scale)
        kv_cache[new_slots // size, :, new_slots % size] = torch.cat([key, value], dim=-1)[written]
        for tokens, slots, distances, same_image in metadata.groups:
            visible = (distances >= 0) | same_image
            if self._window:  # vLLM has freed the slots that no query sees.
                visible &= distances < self._window
                slots = torch.where(visible.any(dim=2)[:, 0], slots, slots[:, -1:])
            cached = kv_cache[slots // size, :, slots % size].to(query.dtype)
            keys, values = cached.transpose(1, 2).chunk(2, dim=-1)
            if in_fp8:
                keys = keys * layer._k_scale
                values = values * layer._v_scale
            inputs = query[tokens].transpose(1, 2), keys, values, visible
            output[tokens] = attend_with_mask(*inputs, self.scale, self._sinks).transpose(1, 2)
        return output


class PlainAttentionBackend(CPUAttentionBackend):
    forward_includes_kv_cache_update = True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # An empty list allows every size.

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type:
        return PlainAttention

    @staticmethod
    def get_builder_cls() -> type:
        return PlainMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]
