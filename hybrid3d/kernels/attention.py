"""Causal attention over packed sequences, which may share the keys of a common start.

The Triton kernels here read shared keys in place. Where they do not suit, `attend` uses
torch's FlashAttention 2, or plain SDPA in fp32 and on a CPU. FlashAttention 2 takes twice as long
on Hopper: it uses none of Hopper's instructions, needs a copy of the prompt's keys for each
response, and computes each key's gradient once for every query head.

Each Triton program holds one tile of queries and loops over tiles of keys, or the reverse. Tiles
are loaded with zeros past their sequence's end, so that a NaN in one sequence reaches no other.
Long sequences go to cuDNN, which is faster on them.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from hybrid3d.kernels import long_attention
from hybrid3d.kernels.attention_tiles import TILE_TOKENS, Tiling
from hybrid3d.kernels.card import current_card
from hybrid3d.kernels.long_attention import LongSequence

TILE, LOG2_E = tl.constexpr(TILE_TOKENS), tl.constexpr(1.4426950408889634)

MOST_COPIES = 4  # of a shared token on average, on the paths that copy it for each sequence


class Tiles(NamedTuple):
    """Holds what `attention_tiles.tiles` returns, with its tables on the device."""

    queries: Tensor
    keys: Tensor
    long_sequences: list[LongSequence]
    shared: Tensor | None = None


class Blocks(NamedTuple):
    """Describes runs of neighbouring tokens that all attend to each other, as Gemma's images do."""

    query_rows: Tensor
    seqs: "Attention"  # one sequence for each run


@dataclass(frozen=True)
class Attention:
    """Describes which keys the queries of a packed micro-batch attend to.

    Each sequence of queries attends causally to its own sequence of keys, and the two are aligned
    at their ends. If sequences share keys, `key_rows` gives the token index of each key.
    """

    query_ends: list[int]  # These two are the host's copies of cu_seqlens, and start with 0.
    key_ends: list[int]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    key_rows: Tensor | None
    tiles: dict[Tiling, Tiles]  # for each kind of layer that the model has
    blocks: dict[int | None, Blocks] = field(default_factory=dict)  # by the layers' window


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqs: Attention,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Any:
    """Compute attention on [tokens, heads, head_dim] with the fastest kernel that supports it.

    A query sees the last `window` keys, its own included. `sinks` has a logit for each head, which
    joins the softmax and has no value.
    """
    output = _attend_causally(q, k, v, seqs, scale, window, sinks)
    if not seqs.blocks:
        return output
    # The blocks' queries are computed again, so that no kernel needs another mask.
    rows, blocks = seqs.blocks[window]
    again = _attend_to_copies(q[rows], k, v, blocks, scale, window, None, causal=False)
    return output.index_copy(0, rows, again)


def _attend_causally(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqs: Attention,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Any:
    many_copies = seqs.key_ends[-1] > MOST_COPIES * seqs.query_ends[-1]
    if q.is_cuda and suits(q, has_no_alternative=sinks is not None or many_copies):
        return TiledAttention.apply(q, k, v, seqs, scale, window, sinks)
    return _attend_to_copies(q, k, v, seqs, scale, window, sinks, causal=True)


def _attend_to_copies(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqs: Attention,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    causal: bool,
) -> Any:
    """Compute attention with torch's kernels, for which each sequence needs its own keys."""
    if seqs.key_rows is not None:
        k, v = k.index_select(0, seqs.key_rows), v.index_select(0, seqs.key_rows)
    if q.is_cuda and q.dtype != torch.float32 and sinks is None:
        sizes = seqs.cu_seqlens_q, seqs.cu_seqlens_k, seqs.max_seqlen_q, seqs.max_seqlen_k
        reach = (window or 0) - 1, 0
        if not causal:
            reach = min(window or seqs.max_seqlen_k, seqs.max_seqlen_k) - 1, seqs.max_seqlen_q - 1
        return varlen_attn(q, k, v, *sizes, scale=scale, window_size=reach, enable_gqa=True)
    queries, keys = ([b - a for a, b in pairwise(e)] for e in (seqs.query_ends, seqs.key_ends))
    each = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    return torch.cat([_attend_torch(*sequence, scale, window, sinks, causal) for sequence in each])


def _attend_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    causal: bool,
) -> Tensor:
    """Compute one sequence's attention with torch's SDPA."""
    visible = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device)
    if causal:
        visible = visible.tril(len(k) - len(q))
    if window:
        visible = visible.triu(len(k) - len(q) - window + 1)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return attend_with_mask(q, k, v, visible, scale, sinks)[0].transpose(0, 1)


def attend_with_mask(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """Run SDPA on [batch, heads, tokens, head_dim]. A sink is a key of zeros with a bias."""
    mask = visible
    if sinks is not None:
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
        bias = torch.where(visible, 0, -torch.inf).to(q.dtype).expand(*q.shape[:3], -1)
        mask = torch.cat([bias, sinks[:, None, None].expand(*q.shape[:3], 1)], dim=-1)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def suits(q: Tensor, has_no_alternative: bool) -> bool:
    """Say whether the Triton kernels support these queries, and are this card's best choice.

    FlashAttention 2 was written for the cards without asynchronous tensor cores, so they keep it.
    But it has no sinks, for which SDPA would take memory that is quadratic in the length. And in a
    deep tree, so would the copies of keys that it needs.
    """
    if not has_kernels(q.dtype, q.shape[2]) or q.numel() >= 2**31:
        return False
    return current_card().has_async_tensor_cores or has_no_alternative


def has_kernels(dtype: torch.dtype, head_dim: int) -> bool:
    """Say whether the Triton kernels, which copy no shared keys, can run on this card."""
    card = current_card()
    if not card.is_supported or dtype != torch.bfloat16 or head_dim not in (64, 128, 256):
        return False
    return head_dim < 256 or not card.has_little_shared_memory  # Its backward pass needs 160 KiB.


# The kernels use FlashAttention's names. LSE is the log-sum-exp of each query's scores, in base 2,
# and DELTA is the dot product of each query's output with that output's gradient.


@triton.jit
def _offsets(tokens, head, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    return (tokens[:, None] * HEADS + head) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit
def _load_tile(X, first, end, column, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Load one head of a tile of tokens from what `_tile_source` gave, with zeros from `end` on."""
    if isinstance(X, tl.tensor_descriptor):
        tile = load_ragged(X, 0, end, [first, column])
    else:
        tokens = first + tl.arange(0, TILE)
        offsets = column + _offsets(tokens, 0, HEADS, HEAD_DIM)
        tile = tl.load(X + offsets, mask=tokens[:, None] < end, other=0)
    return tile


@triton.jit
def _query_tile(Q, tile_table, shared_table, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Load this program's queries. Also return their offsets, and the bounds of their keys."""
    head, tile = tl.program_id(0), tile_table + 5 * tl.program_id(1)
    first, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    shared_start, shared_end = tl.load(tile + 3), tl.load(tile + 4)
    shared_steps = tl.cdiv(shared_end - shared_start, TILE)
    if shared_table is not None:
        shared_steps = shared_end - shared_start
    bounds = first, shared_steps, shared_start, shared_end, start - shared_steps * TILE, end
    tokens, steps = first + tl.arange(0, TILE), shared_steps + (first - start) // TILE + 1
    offsets, mask = _offsets(tokens, head, HEADS, HEAD_DIM), tokens[:, None] < end
    return tl.load(Q + offsets, mask=mask, other=0), head, tokens, end, offsets, mask, steps, bounds


@triton.jit
def _scores(
    q, K, V, shared_table, column, bounds, step, KV_HEADS: tl.constexpr, WINDOW: tl.constexpr
):
    """Return the queries' masked attention scores for key tile `step`, and its k and v.

    The shared keys' tiles are numbered first.
    """
    first, shared_steps, shared_start, shared_end, own_origin, own_end = bounds
    start = tl.where(step < shared_steps, shared_start, own_origin) + step * TILE
    end = tl.where(step < shared_steps, shared_end, own_end)
    gap = tl.where(step < shared_steps, own_origin + shared_steps * TILE - shared_end, 0)
    if shared_table is not None:
        is_shared, entry = step < shared_steps, shared_table + 3 * (shared_start + step)
        start = tl.where(is_shared, tl.load(entry, is_shared, 0), start)
        end = tl.where(is_shared, tl.load(entry + 1, is_shared, 0), end)
        gap = tl.load(entry + 2, is_shared, 0)
    k = _load_tile(K, start, end, column, KV_HEADS, q.shape[1])
    v = _load_tile(V, start, end, column, KV_HEADS, q.shape[1])
    scores = tl.dot(q, tl.trans(k))
    if start + TILE > tl.minimum(first, end):
        keys, last_visible = start + tl.arange(0, TILE), first + tl.arange(0, TILE)
        visible = keys[None, :] <= tl.minimum(last_visible, end - 1)[:, None]
        scores = tl.where(visible, scores, -float("inf"))
    if WINDOW:  # Shared keys count as if they stood just before the sequence's own.
        distance = (first - start - gap + tl.arange(0, TILE))[:, None] - tl.arange(0, TILE)[None, :]
        scores = tl.where(distance < WINDOW, scores, -float("inf"))
    return scores, k, v


@triton.jit
def _fwd(
    Q, K, V, SINKS, OUT, LSE, tile_table, shared_table, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    tile = _query_tile(Q, tile_table, shared_table, HEADS, HEAD_DIM)
    q, head, tokens, end, offsets, mask, steps, bounds = tile
    row_max, row_sum = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    if WINDOW:  # A query may see nothing in its first tile, and -inf minus -inf is NaN.
        row_max = tl.full([TILE], -1e30, tl.float32)
    if SINKS is not None:
        row_max = tl.zeros([TILE], tl.float32) + tl.load(SINKS + head).to(tl.float32) * LOG2_E
        row_sum += 1
    out, column = tl.zeros([TILE, HEAD_DIM], tl.float32), head // (HEADS // KV_HEADS) * HEAD_DIM
    for step in range(steps):
        scores, _, v = _scores(q, K, V, shared_table, column, bounds, step, KV_HEADS, WINDOW)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * (scale * LOG2_E))
        alpha, p = tl.exp2(row_max - new_max), tl.exp2(scores * (scale * LOG2_E) - new_max[:, None])
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, 1)
        out = tl.dot(p.to(v.dtype), v, out * alpha[:, None])
    tl.store(OUT + offsets, out * (1 / row_sum)[:, None], mask=mask)
    tl.store(LSE + tokens * HEADS + head, row_max + tl.log2(row_sum), mask=tokens < end)


@triton.jit
def _bwd_dq(
    Q, K, V, OUT, LSE, DOUT, DELTA, DQ, tile_table, shared_table, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    tile = _query_tile(Q, tile_table, shared_table, HEADS, HEAD_DIM)
    q, head, tokens, end, offsets, mask, steps, bounds = tile
    dout = tl.load(DOUT + offsets, mask=mask, other=0)
    delta = tl.sum(dout.to(tl.float32) * tl.load(OUT + offsets, mask=mask, other=0), 1)
    tl.store(DELTA + tokens * HEADS + head, delta, mask=tokens < end)
    lse = tl.load(LSE + tokens * HEADS + head, mask=tokens < end, other=0)
    dq, column = tl.zeros([TILE, HEAD_DIM], tl.float32), head // (HEADS // KV_HEADS) * HEAD_DIM
    for step in range(steps):
        scores, k, v = _scores(q, K, V, shared_table, column, bounds, step, KV_HEADS, WINDOW)
        p = tl.exp2(scores * (scale * LOG2_E) - lse[:, None])
        ds = p * (tl.dot(dout, tl.trans(v)) - delta[:, None])
        dq = tl.dot(ds.to(k.dtype), k, dq)
    tl.store(DQ + offsets, dq * scale, mask=mask)


@triton.jit
def _bwd_dkdv(
    Q, K, V, LSE, DOUT, DELTA, DK, DV, tile_table, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, tile = tl.program_id(0) % KV_HEADS, tile_table + 5 * (tl.program_id(0) // KV_HEADS)
    keys, keys_end = tl.load(tile) + tl.arange(0, TILE), tl.load(tile + 1)
    start, end, gap = tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)
    offsets, mask = _offsets(keys, kv_head, KV_HEADS, HEAD_DIM), keys[:, None] < keys_end
    k, v = tl.load(K + offsets, mask=mask, other=0), tl.load(V + offsets, mask=mask, other=0)
    dk, dv = tl.zeros([TILE, HEAD_DIM], tl.float32), tl.zeros([TILE, HEAD_DIM], tl.float32)
    for step in range(tl.cdiv(end - start, TILE) * GROUP):
        head, first = kv_head * GROUP + step % GROUP, start + step // GROUP * TILE
        queries = first + tl.arange(0, TILE)
        q = _load_tile(Q, first, end, head * HEAD_DIM, HEADS, HEAD_DIM)
        dout = _load_tile(DOUT, first, end, head * HEAD_DIM, HEADS, HEAD_DIM)
        lse = tl.load(LSE + queries * HEADS + head, mask=queries < end, other=0)
        lse = tl.where(queries < end, lse, float("inf"))
        delta = tl.load(DELTA + queries * HEADS + head, mask=queries < end, other=0)
        p = tl.exp2(tl.dot(k, tl.trans(q)) * (scale * LOG2_E) - lse[None, :])
        if first < keys_end:
            p = tl.where(keys[:, None] <= queries[None, :], p, 0)
        if WINDOW:
            p = tl.where(queries[None, :] - (keys + gap)[:, None] < WINDOW, p, 0)
        dv = tl.dot(p.to(q.dtype), dout, dv)
        ds = p * (tl.dot(v, tl.trans(dout)) - delta[None, :])
        dk = tl.dot(ds.to(q.dtype), q, dk)
    tl.atomic_add(DK + offsets, dk * scale, mask=mask, sem="relaxed")
    tl.atomic_add(DV + offsets, dv, mask=mask, sem="relaxed")


def _tile_source(x: Tensor) -> Any:
    """Return a descriptor of `x` for the Tensor Memory Accelerator, or `x` itself on other cards.

    Triton can emulate a descriptor there, but then loads one element at a time.
    """
    if not current_card().has_async_tensor_cores:
        return x
    return create_ragged_descriptor(x.flatten(1), [TILE_TOKENS, x.shape[2]])


def _launch_options(head_dim: int, backward: bool) -> dict[str, int]:
    """Return a kernel's warps and pipeline stages.

    Heads of 256 need more warps for their accumulators, and fewer stages to fit in shared memory.
    """
    if head_dim == 256:
        return {"num_warps": 8, "num_stages": 1 if backward else 2}
    return {"num_warps": 4, "num_stages": 2 if backward else 3}


class TiledAttention(torch.autograd.Function):
    """Run the Triton kernels on q, k and v of shape [tokens, heads, head_dim]."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seqs: Attention,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        ctx.tiles = tiles = seqs.tiles[Tiling.of(window, sinks is not None, q.shape[2])]
        ctx.sizes = scale, q.shape[1], *k.shape[1:], window or 0
        _fwd[q.shape[1], len(tiles.queries)](
            q, _tile_source(k), _tile_source(v), sinks, out, lse,
            tiles.queries, tiles.shared, *ctx.sizes, **_launch_options(q.shape[2], backward=False),
        )  # fmt: skip
        ctx.long = [long_attention.forward(s, q, k, v, out, scale) for s in tiles.long_sequences]
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, sinks, out, lse), tiles = ctx.saved_tensors, ctx.tiles
        dout, delta = dout.contiguous(), torch.empty_like(lse)
        dq, dkv = torch.empty_like(q), k.new_zeros(2, *k.shape, dtype=torch.float32)
        launch = _launch_options(q.shape[2], backward=True)
        _bwd_dq[q.shape[1], len(tiles.queries)](
            q, _tile_source(k), _tile_source(v), out, lse, dout, delta, dq,
            tiles.queries, tiles.shared, *ctx.sizes, **launch,
        )  # fmt: skip
        _bwd_dkdv[(k.shape[1] * len(tiles.keys),)](
            _tile_source(q), k, v, lse, _tile_source(dout), delta, *dkv,
            tiles.keys, *ctx.sizes, **launch,
        )  # fmt: skip
        for sequence, saved in zip(tiles.long_sequences, ctx.long, strict=True):
            long_attention.backward(sequence, saved, (dout, q, k, v, out), (dq, *dkv), ctx.sizes[0])
        dsinks = None
        if sinks is not None:
            probabilities = torch.exp2(sinks.float() * LOG2_E.value - lse)
            dsinks = -(probabilities * delta).sum(0).to(sinks.dtype)
        return dq, *dkv.to(k.dtype), None, None, None, dsinks
