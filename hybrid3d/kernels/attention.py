"""Attention on Hopper GPUs, which reads a shared prompt's keys where they lie.

torch's FlashAttention 2 uses none of Hopper's instructions, needs the prompt's keys copied for each
response, and makes each key's gradient once for every query head. It takes twice as long.

A program holds one tile of rows, and meets the other side's tiles in turn. Those are copied in
whole, so they may end with rows of the next run, which get a probability of zero.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes carry none.

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hybrid3d.training.packing import TILE_ROWS, Attention

TILE, LOG2_E = tl.constexpr(TILE_ROWS), tl.constexpr(1.4426950408889634)


def suits(q: Tensor) -> bool:
    hopper = torch.cuda.get_device_capability(q.device)[0] == 9
    return hopper and q.dtype == torch.bfloat16 and q.shape[2] in (64, 128) and q.numel() < 2**31


@triton.jit
def _places(rows, head, HEADS: tl.constexpr, SIZE: tl.constexpr):
    return (rows[:, None] * HEADS + head) * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _query_tile(Q, tiles, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """This program's queries, where they lie, and the steps that `_scores` takes over the run."""
    head, tile = tl.program_id(0), tiles + 5 * tl.program_id(1)
    first, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    shared_start, shared_end = tl.load(tile + 3), tl.load(tile + 4)
    shared_steps = tl.cdiv(shared_end - shared_start, TILE)
    run = first, shared_steps, shared_start, shared_end, start - shared_steps * TILE, end
    rows, steps = first + tl.arange(0, TILE), shared_steps + (first - start) // TILE + 1
    places, inside = _places(rows, head, HEADS, SIZE), rows[:, None] < end
    return tl.load(Q + places, mask=inside, other=0), head, rows, end, places, inside, steps, run


@triton.jit
def _scores(q, K, V, column, run, step):
    first, shared_steps, shared_start, shared_end, own_origin, own_end = run
    start = tl.where(step < shared_steps, shared_start, own_origin) + step * TILE
    end = tl.where(step < shared_steps, shared_end, own_end)
    k, v = K.load([start, column]), V.load([start, column])
    scores = tl.dot(q, tl.trans(k))
    if start + TILE > tl.minimum(first, end):
        keys, last_visible = start + tl.arange(0, TILE), first + tl.arange(0, TILE)
        visible = keys[None, :] <= tl.minimum(last_visible, end - 1)[:, None]
        scores = tl.where(visible, scores, -float("inf"))
    return scores, k, v


@triton.jit
def _forward(
    Q, K, V, OUT, NORMALISERS, tiles, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    q, head, rows, end, places, inside, steps, run = _query_tile(Q, tiles, HEADS, SIZE)
    peak, total = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    out = tl.zeros([TILE, SIZE], tl.float32)
    for step in range(steps):
        scores, _, v = _scores(q, K, V, head // (HEADS // KV_HEADS) * SIZE, run, step)
        higher = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
        shrink, p = tl.exp2(peak - higher), tl.exp2(scores * (scale * LOG2_E) - higher[:, None])
        peak, total = higher, total * shrink + tl.sum(p, 1)
        out = tl.dot(p.to(v.dtype), v, out * shrink[:, None])
    tl.store(OUT + places, out * (1 / total)[:, None], mask=inside)
    tl.store(NORMALISERS + rows * HEADS + head, peak + tl.log2(total), mask=rows < end)


@triton.jit
def _by_queries(
    Q, K, V, OUT, NORMALISERS, BY_OUT, MEANS, BY_Q, tiles, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    q, head, rows, end, places, inside, steps, run = _query_tile(Q, tiles, HEADS, SIZE)
    by_out = tl.load(BY_OUT + places, mask=inside, other=0)
    mean = tl.sum(by_out.to(tl.float32) * tl.load(OUT + places, mask=inside, other=0), 1)
    tl.store(MEANS + rows * HEADS + head, mean, mask=rows < end)
    normaliser = tl.load(NORMALISERS + rows * HEADS + head, mask=rows < end, other=0)
    by_q = tl.zeros([TILE, SIZE], tl.float32)
    for step in range(steps):
        scores, k, v = _scores(q, K, V, head // (HEADS // KV_HEADS) * SIZE, run, step)
        p = tl.exp2(scores * (scale * LOG2_E) - normaliser[:, None])
        by_scores = p * (tl.dot(by_out, tl.trans(v)) - mean[:, None])
        by_q = tl.dot(by_scores.to(k.dtype), k, by_q)
    tl.store(BY_Q + places, by_q * scale, mask=inside)


@triton.jit
def _by_keys(
    Q, K, V, NORMALISERS, BY_OUT, MEANS, BY_K, BY_V, tiles, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, tile = tl.program_id(0) % KV_HEADS, tiles + 4 * (tl.program_id(0) // KV_HEADS)
    keys, keys_end = tl.load(tile) + tl.arange(0, TILE), tl.load(tile + 1)
    start, end = tl.load(tile + 2), tl.load(tile + 3)
    places, inside = _places(keys, kv_head, KV_HEADS, SIZE), keys[:, None] < keys_end
    k, v = tl.load(K + places, mask=inside, other=0), tl.load(V + places, mask=inside, other=0)
    by_k, by_v = tl.zeros([TILE, SIZE], tl.float32), tl.zeros([TILE, SIZE], tl.float32)
    for step in range(tl.cdiv(end - start, TILE) * GROUP):
        head, first = kv_head * GROUP + step % GROUP, start + step // GROUP * TILE
        rows = first + tl.arange(0, TILE)
        q, by_out = Q.load([first, head * SIZE]), BY_OUT.load([first, head * SIZE])
        normaliser = tl.load(NORMALISERS + rows * HEADS + head, mask=rows < end, other=0)
        normaliser = tl.where(rows < end, normaliser, float("inf"))
        mean = tl.load(MEANS + rows * HEADS + head, mask=rows < end, other=0)
        p = tl.exp2(tl.dot(k, tl.trans(q)) * (scale * LOG2_E) - normaliser[None, :])
        if first < keys_end:
            p = tl.where(keys[:, None] <= rows[None, :], p, 0)
        by_v = tl.dot(p.to(q.dtype), by_out, by_v)
        by_scores = p * (tl.dot(v, tl.trans(by_out)) - mean[None, :])
        by_k = tl.dot(by_scores.to(q.dtype), q, by_k)
    tl.atomic_add(BY_K + places, by_k * scale, mask=inside, sem="relaxed")
    tl.atomic_add(BY_V + places, by_v, mask=inside, sem="relaxed")


def _in_tiles(x: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x.flatten(1), [TILE_ROWS, x.shape[2]])


class TiledAttention(torch.autograd.Function):
    """On [rows, heads, size]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, runs: Attention, scale: float) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out, normalisers = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        ctx.runs, ctx.sizes = runs, (scale, q.shape[1], *k.shape[1:])
        _forward[q.shape[1], len(runs.query_tiles)](
            q, _in_tiles(k), _in_tiles(v), out, normalisers,
            runs.query_tiles, *ctx.sizes, num_stages=3,
        )  # fmt: skip
        ctx.save_for_backward(q, k, v, out, normalisers)
        return out

    @staticmethod
    def backward(ctx: Any, by_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        (q, k, v, out, normalisers), runs = ctx.saved_tensors, ctx.runs
        by_out, means = by_out.contiguous(), torch.empty_like(normalisers)
        by_q, by_kv = torch.empty_like(q), k.new_zeros(2, *k.shape, dtype=torch.float32)
        _by_queries[q.shape[1], len(runs.query_tiles)](
            q, _in_tiles(k), _in_tiles(v), out, normalisers, by_out, means, by_q,
            runs.query_tiles, *ctx.sizes, num_stages=2,
        )  # fmt: skip
        _by_keys[(k.shape[1] * len(runs.key_tiles),)](
            _in_tiles(q), k, v, normalisers, _in_tiles(by_out), means, *by_kv,
            runs.key_tiles, *ctx.sizes, num_stages=2,
        )  # fmt: skip
        by_k, by_v = by_kv.to(k.dtype)
        return by_q, by_k, by_v, None, None
