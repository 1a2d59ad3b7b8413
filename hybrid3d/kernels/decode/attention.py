"""Attention of one new token per row to the paged KV cache, in the chunks that `chunks` cuts.

With drafts, a sequence has `width` neighbouring rows of rising lengths, which read its cache once.
In a layer with a sliding window, a chunk's tokens count from the start of the first row's window.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.attention import LOG2_E
from hybrid3d.kernels.card import current_card
from hybrid3d.kernels.decode import chunks, overlap
from hybrid3d.kernels.decode.kv_cache import Rows
from hybrid3d.kernels.decode.linear import load_sum
from hybrid3d.kernels.decode.overlap import wait_for_previous_kernel

TILE_TOKENS = 32
QUERIES_PER_WARP = 16  # A warp has whole rows of scores, so its softmax needs no synchronization.


class Tiling(NamedTuple):
    """Holds the kernels' launch parameters. Those in `tiling_for` were the fastest on an H100."""

    programs: int  # Sequences are split until there are about this many.
    stages: int  # of the loop's pipeline
    merged_parts: int  # partial results that are loaded at once
    merged_heads: int = 1  # by one program
    merge_warps: int = 1


class Work(NamedTuple):
    """Holds `chunks.Chunks` on the GPU, in buffers of a fixed size for a CUDA graph."""

    chunk_count: Tensor
    table: Tensor
    offsets: Tensor


class Scoring(NamedTuple):
    """Says how a layer weighs the cached tokens."""

    scale: float
    window: int | None = None  # the tokens that a query sees, its own included
    sinks: Tensor | None = None  # for each head, a logit that joins the softmax


def tiling_for(rows: int, head_dim: int) -> Tiling:
    card = current_card()
    # Five stages hold two tiles of keys and values in shared memory, and three stages hold one.
    # A small card takes three, so that its SMs still have room for several programs each.
    stages = 3 if card.has_little_shared_memory else 5
    if rows <= 8:
        return Tiling(3 * card.sms, stages, 64, merge_warps=4)
    if rows <= 24:
        return Tiling(3 * card.sms, stages, 8)
    if rows <= 256:  # Short chunks let all SMs end at about the same time.
        return Tiling(16 * card.sms, stages, 4, 2)
    return Tiling(6 * card.sms, 3 if head_dim >= 128 else stages, 2, 4)


def _tile_queries(queries: int) -> int:
    """Return how many queries a program has room for, if a sequence has this many to a KV head."""
    return max(QUERIES_PER_WARP, triton.next_power_of_2(queries))


def chunk_limits(
    sequences: int, heads: int, kv_heads: int, head_dim: int, width: int = 1
) -> tuple[int, int]:
    """Return the `wanted` and `max_rows` with which to cut a batch padded to `sequences`."""
    queries = heads // kv_heads * width
    wanted = triton.cdiv(tiling_for(sequences, head_dim).programs, kv_heads)
    return wanted, _tile_queries(queries) // queries


@triton.jit
def _chunk_kernel(
    queries, cache, block_stride, head_stride, token_stride, lengths, requests, block_table,
    table_stride, chunk_count, table, offsets, partials, lses, scale, value_scale,
    GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, FIELDS: tl.constexpr,
    QUERIES: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    kv_head, heads, column = tl.program_id(0), tl.num_programs(0) * GROUP, tl.arange(0, DIM)
    sibling = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    total_chunks = tl.load(chunk_count)
    # Most programs have one chunk, so values that are kept for a next one only waste registers.
    for chunk in tl.range(tl.program_id(1), total_chunks, tl.num_programs(1), disable_licm=True):
        line = table + chunk * FIELDS
        row, count = tl.load(line), tl.load(line + 1)
        start, end, index = tl.load(line + 2), tl.load(line + 3), tl.load(line + 4)
        if WINDOW:
            skipped = tl.maximum(tl.load(lengths + row) - WINDOW, 0)
            start += skipped
            end += skipped
        # A sequence's own chunks were cut for the most tokens that it may have after the burst.
        end = tl.where(count == WIDTH, tl.minimum(end, tl.load(lengths + row + (WIDTH - 1))), end)
        blocks = block_table + tl.load(requests + row) * table_stride
        used = sibling < count
        if WIDTH > 1:
            own_lengths = tl.load(lengths + row + sibling, used, 0)
        result = (tl.load(offsets + row + sibling, used, 0) + index) * heads + head
        wait_for_previous_kernel(PDL)
        query_rows = (row + sibling) * heads + head
        q = tl.load(queries + query_rows[:, None] * DIM + column[None, :], used[:, None], 0)
        if value_scale is not None and q.dtype == tl.bfloat16:
            q = q.to(tl.float16)  # Turning FP8 into bf16 would take about as long as reading it.
        largest, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
        out = tl.zeros([QUERIES, DIM], tl.float32)
        for first in range(start, end, TOKENS):
            token = first + tl.arange(0, TOKENS)
            inside = token < end
            read = tl.minimum(token, end - 1)  # The later slots may hold NaN.
            block = tl.load(blocks + read // BLOCK_SIZE).to(tl.int64)
            slots = block * block_stride + kv_head * head_stride + read % BLOCK_SIZE * token_stride
            keys = cache + slots[:, None] + column[None, :]
            k = tl.load(keys).to(q.dtype)
            v = tl.load(keys + DIM).to(q.dtype)
            scores = tl.where(inside[None, :], tl.dot(q, k.T) * scale, -float("inf"))
            if WIDTH > 1:
                age = own_lengths[:, None] - token[None, :]  # It is 1 for a row's own token.
                scores = tl.where(age > 0, scores, -float("inf"))
                if WINDOW:
                    scores = tl.where(age <= WINDOW, scores, -float("inf"))
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights, rescale = (
                tl.exp2(scores - new_largest[:, None]),
                tl.exp2(largest - new_largest),
            )
            total, largest = total * rescale + tl.sum(weights, 1), new_largest
            out = tl.dot(weights.to(v.dtype), v, out * rescale[:, None])
        total = tl.where(total == 0, 1, total)  # An empty chunk gives zeros, which weigh nothing.
        if value_scale is not None:
            out *= tl.load(value_scale)
        targets = partials + result[:, None] * DIM + column[None, :]
        tl.store(targets, out / total[:, None], used[:, None])
        tl.store(lses + result, largest + tl.log2(total), used)
    wait_for_previous_kernel(PDL)  # Even without chunks, this kernel must not end before that one.


@triton.jit
def _merge_kernel(
    partials, lses, offsets, out, sinks, gates, split_stride, row_stride, head_stride,
    SPLITS: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    heads, row = tl.num_programs(0) * HEADS, tl.program_id(1)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    column = tl.arange(0, DIM)[None, :]
    largest, total = tl.full([HEADS, 1], -1e30, tl.float32), tl.zeros([HEADS, 1], tl.float32)
    merged = tl.zeros([HEADS, DIM], tl.float32)
    if sinks is not None:
        largest = tl.load(sinks + head).to(tl.float32) * LOG2_E
        total += 1
    wait_for_previous_kernel(PDL)
    for first in range(start, end, PARTS):
        part = first + tl.arange(0, PARTS)[:, None, None]
        result, used = part * heads + head[None], part < end
        lse = tl.load(lses + result, used, -float("inf"))
        values = tl.load(partials + result * DIM + column[None], used, 0)
        new_largest = tl.maximum(largest, tl.max(lse, 0))
        weights, rescale = tl.exp2(lse - new_largest[None]), tl.exp2(largest - new_largest)
        total, largest = total * rescale + tl.sum(weights, 0), new_largest
        merged = merged * rescale + tl.sum(weights * values, 0)
    merged /= tl.where(total == 0, 1, total)
    if gates is not None:
        gate = gates + row * row_stride + head * head_stride + column
        merged *= tl.sigmoid(load_sum(gate, column < DIM, split_stride, SPLITS))
    tl.store(out + (row * heads + head) * DIM + column, merged)


def attend(
    queries: Tensor,
    cache: Tensor,
    rows: Rows,
    work: Work,
    scoring: Scoring,
    width: int = 1,
    value_scale: Tensor | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    """Return attention's output as [rows, heads × head_dim]. Rows without chunks get zeros.

    An FP8 cache needs its `value_scale`. The queries have the keys' scale in them. The output is
    multiplied by the sigmoid of `gates`, which are partial sums, [splits, rows, heads, head_dim].
    """
    count, heads, head_dim = queries.shape
    _, kv_heads, block_size, _ = cache.shape
    sequences = count // width
    group = heads // kv_heads
    tiling = tiling_for(sequences, head_dim)
    tile_queries = _tile_queries(group * width)
    wanted, max_rows = chunk_limits(sequences, heads, kv_heads, head_dim, width)
    results = width * chunks.upper_bounds(sequences, wanted, max_rows)[1]
    partials = queries.new_empty(results, heads, head_dim, dtype=torch.float32)
    lses, out = partials.new_empty(results, heads), torch.empty_like(queries)
    # One warp's registers would not hold the queries and the output at a head size of 256.
    warps = tile_queries // QUERIES_PER_WARP * triton.cdiv(head_dim, 128)
    _chunk_kernel[kv_heads, sequences + wanted](
        queries, cache, *cache.stride()[:3], rows.lengths, rows.requests, rows.block_table,
        rows.block_table.stride(0), *work, partials,
        lses, scoring.scale * LOG2_E.value, value_scale, group, head_dim, block_size,
        chunks.FIELDS, tile_queries, TILE_TOKENS, width, scoring.window or 0,
        num_warps=warps, num_stages=tiling.stages, **overlap.options(queries),
    )  # fmt: skip
    gate_layout = (0, 0, 0, 0) if gates is None else (*gates.stride()[:3], len(gates))
    merged_heads = math.gcd(heads, tiling.merged_heads)
    _merge_kernel[heads // merged_heads, count](
        partials, lses, work.offsets, out, scoring.sinks, gates, *gate_layout, head_dim,
        tiling.merged_parts, merged_heads, num_warps=tiling.merge_warps, **overlap.options(queries),
    )  # fmt: skip
    return out.flatten(1)
