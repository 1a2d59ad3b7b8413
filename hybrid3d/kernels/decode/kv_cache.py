"""Applies the QK norms and RoPE to a decode step's heads, and writes its K and V to the cache."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.decode import overlap
from hybrid3d.kernels.decode.fp8 import FP8_MAX, Fp8Format
from hybrid3d.kernels.decode.linear import load_sum
from hybrid3d.kernels.decode.overlap import wait_for_previous_kernel

HEADS_PER_PROGRAM = 8
_FP8_MAX = tl.constexpr(FP8_MAX)


class Rows(NamedTuple):
    """Says where in the KV cache the sequence of each row of a decode step is."""

    lengths: Tensor  # including this step's token; a row of length 0 is skipped
    requests: Tensor  # each row's index into `block_table`
    block_table: Tensor
    rope_shifts: Tensor | None = None  # After an image, M-RoPE's position is below the cache's.


class QKNorm(NamedTuple):
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    eps: float = 0.0
    zero_centered: bool = False


@triton.jit
def _norm_weight(is_q, q_weight, k_weight, column, ZERO_CENTERED: tl.constexpr):
    weight = tl.where(is_q, tl.load(q_weight + column), tl.load(k_weight + column)).to(tl.float32)
    return weight + 1 if ZERO_CENTERED else weight


@triton.jit
def _rotate_and_store_kernel(
    sums, cos_sin, q_weight, k_weight, eps, ZERO_CENTERED: tl.constexpr,
    lengths, requests, block_table, rope_shifts,
    table_stride, cache, block_stride, head_stride, token_stride, queries,
    key_mean, balance, hadamard, key_scale, value_scale,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, GATES: tl.constexpr, HALF: tl.constexpr,
    ANGLES: tl.constexpr, BLOCK_SIZE: tl.constexpr, SPLITS: tl.constexpr, HEADS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, pair = tl.program_id(0), tl.arange(0, HALF)[None, :]
    # A pair's columns are ANGLES apart, and the first ANGLES pairs are rotated. This order only
    # permutes the bits of a column's index, which leaves Sylvester's Hadamard matrix as it is.
    column = pair if ANGLES == HALF else pair // ANGLES * 2 * ANGLES + pair % ANGLES
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    all_heads: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    is_q, is_v, exists = head < Q_HEADS, head >= Q_HEADS + KV_HEADS, head < all_heads
    length = tl.load(lengths + row)  # The rows were written before the step's first kernel.
    position = tl.maximum(length - 1, 0)
    block = tl.load(block_table + tl.load(requests + row) * table_stride + position // BLOCK_SIZE)
    rope_position = position
    if rope_shifts is not None:
        rope_position = tl.maximum(position + tl.load(rope_shifts + row), 0)
    angles = cos_sin + rope_position * 2 * ANGLES + pair
    cos = tl.load(angles, pair < ANGLES, 1).to(tl.float32)
    sin = tl.load(angles + ANGLES, pair < ANGLES, 0).to(tl.float32)
    if q_weight is not None:
        x_weight = _norm_weight(is_q, q_weight, k_weight, column, ZERO_CENTERED)
        y_weight = _norm_weight(is_q, q_weight, k_weight, column + ANGLES, ZERO_CENTERED)
    if hadamard is not None:
        is_k = (head >= Q_HEADS) & (head < Q_HEADS + KV_HEADS)
        mean = key_mean + (head - Q_HEADS) * 2 * HALF + column
        x_mean, y_mean = tl.load(mean, is_k, 0), tl.load(mean + ANGLES, is_k, 0)
        its_kv_head = tl.where(is_q, head // (Q_HEADS // KV_HEADS), head - Q_HEADS)
        factors = balance + its_kv_head * 2 * HALF + column
        x_factor, y_factor = tl.load(factors, ~is_v, 1), tl.load(factors + ANGLES, ~is_v, 1)
        quarter = tl.load(hadamard + tl.arange(0, HALF)[:, None] * 2 * HALF + pair)
        k_scale, v_scale = tl.load(key_scale), tl.load(value_scale)
    wait_for_previous_kernel(PDL)

    gates_before = tl.minimum(head, GATES)
    source = sums + (row * (all_heads + GATES) + head + gates_before) * 2 * HALF + column
    split_stride = tl.num_programs(0) * (all_heads + GATES) * 2 * HALF
    first = load_sum(source, exists, split_stride, SPLITS)
    second = load_sum(source + ANGLES, exists, split_stride, SPLITS)
    x, y = first, second
    if q_weight is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / (2 * HALF) + eps)
        x *= scale * x_weight
        y *= scale * y_weight
    first = tl.where(is_v, first, x * cos - y * sin)
    second = tl.where(is_v, second, y * cos + x * sin)
    if hadamard is not None:
        x = (first - x_mean) * tl.where(is_q, 1 / x_factor, x_factor)
        y = (second - y_mean) * tl.where(is_q, 1 / y_factor, y_factor)
        x, y = tl.dot(x + y, quarter.to(tl.float32)), tl.dot(x - y, quarter.to(tl.float32))
        factor = tl.where(is_q, k_scale / (2 * HALF), 1 / k_scale)
        first = tl.where(is_v, first / v_scale, x * factor)
        second = tl.where(is_v, second / v_scale, y * factor)
    target = queries + (row * Q_HEADS + head) * 2 * HALF + column
    tl.store(target, first, is_q)
    tl.store(target + ANGLES, second, is_q)
    slot = cache + block.to(tl.int64) * block_stride + position % BLOCK_SIZE * token_stride
    kv_head = head - tl.where(is_v, Q_HEADS + KV_HEADS, Q_HEADS)
    target = slot + kv_head * head_stride + tl.where(is_v, 2 * HALF, 0) + column
    cached = (head >= Q_HEADS) & exists & (length > 0)
    if hadamard is not None:
        first = tl.clamp(first, -_FP8_MAX, _FP8_MAX, tl.PropagateNan.ALL)
        second = tl.clamp(second, -_FP8_MAX, _FP8_MAX, tl.PropagateNan.ALL)
    tl.store(target, first, cached)
    tl.store(target + ANGLES, second, cached)


def rotate_and_store(
    sums: Tensor,
    cos_sin: Tensor,
    norm: QKNorm,
    rows: Rows,
    cache: Tensor,
    fp8: Fp8Format | None = None,
    gates: int = 0,
) -> Tensor:
    """Cache each row's key and value, and return its queries as [rows, heads, head_dim].

    `sums` has the QKV layer's partial sums, [splits, rows, width]. In gated attention, each of the
    `gates` queries is followed by its gate. `cos_sin` is the table of RoPE, whose width is a power
    of two, and `cache` vLLM's [blocks, KV heads, block size, 2 × head_dim]. With `fp8`, the queries
    are mixed as the keys are, and have the keys' scale in them.
    """
    (splits, count, width), (_, kv_heads, block_size, k_and_v) = sums.shape, cache.shape
    head_dim = k_and_v // 2
    heads = width // head_dim - gates
    dtype = fp8.hadamard.dtype if fp8 else cache.dtype
    queries = cache.new_empty(count, heads - 2 * kv_heads, head_dim, dtype=dtype)
    _rotate_and_store_kernel[count, triton.cdiv(heads, HEADS_PER_PROGRAM)](
        sums, cos_sin, *norm, *rows, rows.block_table.stride(0), cache, *cache.stride()[:3],
        queries, *(fp8 or [None] * 5), queries.shape[1], kv_heads, gates, head_dim // 2,
        cos_sin.shape[1] // 2, block_size, splits, HEADS_PER_PROGRAM, **overlap.options(queries),
    )  # fmt: skip
    return queries
