"""Paged attention for vLLM in plain torch. It never reads a slot that was not written."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend


class Requests(NamedTuple):
    """Requests with equally many queries, which are attended to together."""

    rows: Tensor  # [requests, queries]
    slots: Tensor  # [requests, keys]; past a request's end, its last slot again
    visible: Tensor  # [requests, 1, queries, keys]


class Step(NamedTuple):
    new_slots: Tensor
    groups: list[Requests]


class StepBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, *rest: Any) -> None:
        super().__init__(kv_cache_spec, *rest)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Step:
        batch, size = common_attn_metadata, self.kv_cache_spec.block_size
        starts = batch.query_start_loc.long()
        groups = []
        for queries in starts.diff().unique().tolist():
            members = (starts.diff() == queries).nonzero()[:, 0]
            lengths = batch.seq_lens[members, None].long()
            keys = torch.arange(int(lengths.max()))
            held = torch.minimum(keys, lengths - 1)
            slots = batch.block_table_tensor[members].gather(1, held // size) * size + held % size
            visible = keys <= (lengths - queries + torch.arange(queries))[:, None, :, None]
            groups.append(Requests(starts[members, None] + torch.arange(queries), slots, visible))
        return Step(batch.slot_mapping[: batch.num_actual_tokens], groups)


class PlainAttention(AttentionImpl):
    def __init__(self, num_heads: int, head_size: int, scale: float, *_: Any, **__: Any) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        step: Step | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if step is None:  # a warm-up run
            return output
        cache = kv_cache.flatten(0, 1)
        cache[step.new_slots] = torch.cat([key, value], dim=-1)[: len(step.new_slots)]
        for rows, slots, visible in step.groups:
            keys, values = cache[slots].transpose(1, 2).chunk(2, dim=-1)
            output[rows] = F.scaled_dot_product_attention(
                query[rows].transpose(1, 2),
                keys,
                values,
                visible,
                scale=self.scale,
                enable_gqa=True,
            ).transpose(1, 2)
        return output


class PlainAttentionBackend(CPUAttentionBackend):
    forward_includes_kv_cache_update = True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # any

    @staticmethod
    def get_impl_cls() -> type:
        return PlainAttention

    @staticmethod
    def get_builder_cls() -> type:
        return StepBuilder

    @staticmethod
    def get_kv_cache_shape(
        blocks: int, size: int, heads: int, width: int, **_: Any
    ) -> tuple[int, ...]:
        return blocks, size, heads, 2 * width
