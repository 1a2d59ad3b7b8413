"""Causal attention over packed sequences, several of which may share one prompt's keys.

On Hopper GPUs, the Triton kernels here read a shared prompt's keys in place. Elsewhere `attend`
uses torch's FlashAttention 2, or plain SDPA in fp32 and on a CPU. FlashAttention 2 takes twice as
long on Hopper: it uses none of Hopper's instructions, needs a copy of the prompt's keys for each
response, and computes each key's gradient once for every query head.

Each Triton program holds one tile of queries and loops over tiles of keys, or the reverse. Tiles
are loaded with zeros past their sequence's end, so that a NaN in one sequence reaches no other.
Long sequences go to cuDNN, which is faster on them.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from hybrid3d.kernels import long_attention
from hybrid3d.kernels.long_attention import LongSequence

# A tile has TILE_TOKENS tokens, and a program that computes dk and dv covers at most QUERY_SPAN
# queries. These values were the fastest on an H200.
TILE_TOKENS, QUERY_SPAN = 64, 1024
TILE, LOG2_E = tl.constexpr(TILE_TOKENS), tl.constexpr(1.4426950408889634)


@dataclass(frozen=True)
class Attention:
    """Describes which keys the queries of a packed micro-batch attend to.

    Each sequence of queries attends causally to its own sequence of keys, and the two are aligned
    at their ends. If sequences share a prompt's keys, `key_rows` gives the token index of each key.
    """

    query_ends: list[int]  # These two are the host's copies of cu_seqlens, and start with 0.
    key_ends: list[int]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    key_rows: Tensor | None
    query_tiles: Tensor  # These three are what `tiles` returns.
    key_tiles: Tensor
    long_sequences: list[LongSequence]


def tiles(
    query_ends: list[int], keys: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, list[LongSequence]]:
    """List the query tiles and key tiles that the kernels' programs work on, the costliest first.

    `keys` has the token indices of each sequence's keys. The results are token indices too.
    A query tile is [its start, its sequence's start and end, its shared keys' start and end].
    A key tile is [its start, its end, the start and end of a span of queries that attend to it].
    The sequences that cuDNN computes have no tiles, and are listed third.
    """
    long_sequences, bounds = [], []
    for (start, end), own in zip(pairwise(query_ends), keys, strict=True):
        shared = int(own[0]), int(own[0]) + len(own) - (end - start)
        if (sequence := LongSequence(slice(*shared), slice(start, end))).suits_cudnn:
            long_sequences.append(sequence)
        else:
            bounds.append([start, end, *shared])
    table = np.array(bounds, np.int64).reshape(-1, 4)
    return _query_tiles(table), _key_tiles(table), long_sequences


def _query_tiles(bounds: np.ndarray) -> np.ndarray:
    sequence, first = _ranges(bounds[:, 0], bounds[:, 1], TILE_TOKENS)
    start, _, shared_start, shared_end = bounds[sequence].T
    cost = first - start + shared_end - shared_start
    return np.column_stack([first, bounds[sequence]])[np.argsort(-cost, kind="stable")]


def _key_tiles(bounds: np.ndarray) -> np.ndarray:
    low, high = bounds[:, [2, 0]].ravel(), bounds[:, [3, 1]].ravel()  # shared keys, then its own
    part, first = _ranges(low, high, TILE_TOKENS)
    last, (start, end) = np.minimum(first + TILE_TOKENS, high[part]), bounds[part // 2, :2].T
    tile, query = _ranges(np.maximum(first, start), end, QUERY_SPAN)
    query_end = np.minimum(query + QUERY_SPAN, end[tile])
    order = np.argsort(query - query_end, kind="stable")
    return np.column_stack([first[tile], last[tile], query, query_end])[order]


def _ranges(starts: np.ndarray, stops: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Join `range(start, stop, step)` for each pair; return each value's pair, and the values."""
    counts = -(-(stops - starts) // step)
    pair = np.repeat(np.arange(len(starts)), counts)
    return pair, starts[pair] + step * (np.arange(len(pair)) - (counts.cumsum() - counts)[pair])


def attend(q: Tensor, k: Tensor, v: Tensor, seqs: Attention, scale: float | None = None) -> Any:
    """Compute attention on [tokens, heads, head_dim] with the fastest kernel that supports it."""
    if q.is_cuda and suits(q):
        return TiledAttention.apply(q, k, v, seqs, scale or q.shape[2] ** -0.5)
    if seqs.key_rows is not None:
        k, v = k.index_select(0, seqs.key_rows), v.index_select(0, seqs.key_rows)
    if q.is_cuda and q.dtype != torch.float32:
        sizes = seqs.cu_seqlens_q, seqs.cu_seqlens_k, seqs.max_seqlen_q, seqs.max_seqlen_k
        return varlen_attn(q, k, v, *sizes, scale=scale, window_size=(-1, 0))
    queries, keys = ([b - a for a, b in pairwise(e)] for e in (seqs.query_ends, seqs.key_ends))
    each = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    return torch.cat([_attend_torch(*sequence, scale) for sequence in each])


def _attend_torch(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Compute one sequence's attention with torch's SDPA."""
    visible = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    output = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


def suits(q: Tensor) -> bool:
    """Say whether the Triton kernels support these queries and the GPU that they are on."""
    hopper = torch.cuda.get_device_capability(q.device)[0] == 9
    return hopper and q.dtype == torch.bfloat16 and q.shape[2] in (64, 128) and q.numel() < 2**31


# The kernels use FlashAttention's names. LSE is the log-sum-exp of each query's scores, in base 2,
# and DELTA is the dot product of each query's output with that output's gradient.


@triton.jit
def _offsets(tokens, head, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    return (tokens[:, None] * HEADS + head) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit
def _query_tile(Q, tile_table, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Load this program's queries. Also return their offsets, and the bounds of their keys."""
    head, tile = tl.program_id(0), tile_table + 5 * tl.program_id(1)
    first, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    shared_start, shared_end = tl.load(tile + 3), tl.load(tile + 4)
    shared_steps = tl.cdiv(shared_end - shared_start, TILE)
    bounds = first, shared_steps, shared_start, shared_end, start - shared_steps * TILE, end
    tokens, steps = first + tl.arange(0, TILE), shared_steps + (first - start) // TILE + 1
    offsets, mask = _offsets(tokens, head, HEADS, HEAD_DIM), tokens[:, None] < end
    return tl.load(Q + offsets, mask=mask, other=0), head, tokens, end, offsets, mask, steps, bounds


@triton.jit
def _scores(q, K, V, column, bounds, step):
    """Return the queries' masked attention scores for key tile `step`, and its k and v.

    The shared prompt's tiles are numbered first.
    """
    first, shared_steps, shared_start, shared_end, own_origin, own_end = bounds
    start = tl.where(step < shared_steps, shared_start, own_origin) + step * TILE
    end = tl.where(step < shared_steps, shared_end, own_end)
    k, v = load_ragged(K, 0, end, [start, column]), load_ragged(V, 0, end, [start, column])
    scores = tl.dot(q, tl.trans(k))
    if start + TILE > tl.minimum(first, end):
        keys, last_visible = start + tl.arange(0, TILE), first + tl.arange(0, TILE)
        visible = keys[None, :] <= tl.minimum(last_visible, end - 1)[:, None]
        scores = tl.where(visible, scores, -float("inf"))
    return scores, k, v


@triton.jit
def _fwd(
    Q, K, V, OUT, LSE, tile_table, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    q, head, tokens, end, offsets, mask, steps, bounds = _query_tile(Q, tile_table, HEADS, HEAD_DIM)
    row_max, row_sum = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    out = tl.zeros([TILE, HEAD_DIM], tl.float32)
    for step in range(steps):
        scores, _, v = _scores(q, K, V, head // (HEADS // KV_HEADS) * HEAD_DIM, bounds, step)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * (scale * LOG2_E))
        alpha, p = tl.exp2(row_max - new_max), tl.exp2(scores * (scale * LOG2_E) - new_max[:, None])
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, 1)
        out = tl.dot(p.to(v.dtype), v, out * alpha[:, None])
    tl.store(OUT + offsets, out * (1 / row_sum)[:, None], mask=mask)
    tl.store(LSE + tokens * HEADS + head, row_max + tl.log2(row_sum), mask=tokens < end)


@triton.jit
def _bwd_dq(
    Q, K, V, OUT, LSE, DOUT, DELTA, DQ, tile_table, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    q, head, tokens, end, offsets, mask, steps, bounds = _query_tile(Q, tile_table, HEADS, HEAD_DIM)
    dout = tl.load(DOUT + offsets, mask=mask, other=0)
    delta = tl.sum(dout.to(tl.float32) * tl.load(OUT + offsets, mask=mask, other=0), 1)
    tl.store(DELTA + tokens * HEADS + head, delta, mask=tokens < end)
    lse = tl.load(LSE + tokens * HEADS + head, mask=tokens < end, other=0)
    dq = tl.zeros([TILE, HEAD_DIM], tl.float32)
    for step in range(steps):
        scores, k, v = _scores(q, K, V, head // (HEADS // KV_HEADS) * HEAD_DIM, bounds, step)
        p = tl.exp2(scores * (scale * LOG2_E) - lse[:, None])
        ds = p * (tl.dot(dout, tl.trans(v)) - delta[:, None])
        dq = tl.dot(ds.to(k.dtype), k, dq)
    tl.store(DQ + offsets, dq * scale, mask=mask)


@triton.jit
def _bwd_dkdv(
    Q, K, V, LSE, DOUT, DELTA, DK, DV, tile_table, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, tile = tl.program_id(0) % KV_HEADS, tile_table + 4 * (tl.program_id(0) // KV_HEADS)
    keys, keys_end = tl.load(tile) + tl.arange(0, TILE), tl.load(tile + 1)
    start, end = tl.load(tile + 2), tl.load(tile + 3)
    offsets, mask = _offsets(keys, kv_head, KV_HEADS, HEAD_DIM), keys[:, None] < keys_end
    k, v = tl.load(K + offsets, mask=mask, other=0), tl.load(V + offsets, mask=mask, other=0)
    dk, dv = tl.zeros([TILE, HEAD_DIM], tl.float32), tl.zeros([TILE, HEAD_DIM], tl.float32)
    for step in range(tl.cdiv(end - start, TILE) * GROUP):
        head, first = kv_head * GROUP + step % GROUP, start + step // GROUP * TILE
        queries = first + tl.arange(0, TILE)
        q = load_ragged(Q, 0, end, [first, head * HEAD_DIM])
        dout = load_ragged(DOUT, 0, end, [first, head * HEAD_DIM])
        lse = tl.load(LSE + queries * HEADS + head, mask=queries < end, other=0)
        lse = tl.where(queries < end, lse, float("inf"))
        delta = tl.load(DELTA + queries * HEADS + head, mask=queries < end, other=0)
        p = tl.exp2(tl.dot(k, tl.trans(q)) * (scale * LOG2_E) - lse[None, :])
        if first < keys_end:
            p = tl.where(keys[:, None] <= queries[None, :], p, 0)
        dv = tl.dot(p.to(q.dtype), dout, dv)
        ds = p * (tl.dot(v, tl.trans(dout)) - delta[None, :])
        dk = tl.dot(ds.to(q.dtype), q, dk)
    tl.atomic_add(DK + offsets, dk * scale, mask=mask, sem="relaxed")
    tl.atomic_add(DV + offsets, dv, mask=mask, sem="relaxed")


def _descriptor(x: Tensor) -> Any:
    return create_ragged_descriptor(x.flatten(1), [TILE_TOKENS, x.shape[2]])


class TiledAttention(torch.autograd.Function):
    """Run the Triton kernels on q, k and v of shape [tokens, heads, head_dim]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, seqs: Attention, scale: float) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        ctx.seqs, ctx.sizes = seqs, (scale, q.shape[1], *k.shape[1:])
        _fwd[q.shape[1], len(seqs.query_tiles)](
            q, _descriptor(k), _descriptor(v), out, lse,
            seqs.query_tiles, *ctx.sizes, num_stages=3,
        )  # fmt: skip
        ctx.long = [long_attention.forward(s, q, k, v, out, scale) for s in seqs.long_sequences]
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        (q, k, v, out, lse), seqs = ctx.saved_tensors, ctx.seqs
        dout, delta = dout.contiguous(), torch.empty_like(lse)
        dq, dkv = torch.empty_like(q), k.new_zeros(2, *k.shape, dtype=torch.float32)
        _bwd_dq[q.shape[1], len(seqs.query_tiles)](
            q, _descriptor(k), _descriptor(v), out, lse, dout, delta, dq,
            seqs.query_tiles, *ctx.sizes, num_stages=2,
        )  # fmt: skip
        _bwd_dkdv[(k.shape[1] * len(seqs.key_tiles),)](
            _descriptor(q), k, v, lse, _descriptor(dout), delta, *dkv,
            seqs.key_tiles, *ctx.sizes, num_stages=2,
        )  # fmt: skip
        for sequence, saved in zip(seqs.long_sequences, ctx.long, strict=True):
            long_attention.backward(sequence, saved, (dout, q, k, v, out), (dq, *dkv), ctx.sizes[0])
        dk, dv = dkv.to(k.dtype)
        return dq, dk, dv, None, None
