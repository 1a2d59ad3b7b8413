"""The operations of a decode step, each as its Triton kernel on a GPU and in plain torch on a CPU.

Each twin takes the arguments of the kernel's wrapper, whose docstring describes them.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid3d.kernels import sampling
from hybrid3d.kernels.attention import attend_with_mask
from hybrid3d.kernels.decode import attention, kv_cache, linear, ngrams, norm
from hybrid3d.kernels.decode.attention import Scoring, Work
from hybrid3d.kernels.decode.fp8 import Fp8Format, to_fp8
from hybrid3d.kernels.decode.kv_cache import QKNorm, Rows
from hybrid3d.kernels.decode.low_rank import LowRank, adapted_linear
from hybrid3d.kernels.decode.ngrams import CHECK_BITS, CONTEXT, SLOT_BITS, TOKEN_BITS, Spans
from hybrid3d.kernels.dispatch import by_device
from hybrid3d.kernels.gated_mlp import Factors, gate_and_up


def add_and_norm_torch(
    sums: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    zero_centered: bool = False,
    post_weight: Tensor | None = None,
) -> Tensor:
    total = sums.sum(0)
    if post_weight is not None:
        total = F.rms_norm(total, weight.shape, post_weight + zero_centered, eps)
    residual += total
    return F.rms_norm(residual, weight.shape, weight + zero_centered, eps)


def split_linear_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, adapter: LowRank | None = None
) -> Tensor:
    return adapted_linear(x, weight, bias, adapter)[None]


def split_linears_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor
) -> tuple[Tensor, Tensor]:
    return F.linear(x, weight, bias)[None], F.linear(x, a)[None]


def gated_linear_torch(
    x: Tensor, weight: Tensor, adapter: LowRank | None = None, gelu: bool = False
) -> Tensor:
    """With many rows, this is also the faster one on a GPU."""
    if not gelu:
        factors = Factors(F.linear(x, adapter.a) * adapter.scale, adapter.b) if adapter else None
        return gate_and_up(x, weight, keep=False, adapter=factors)[1]
    gate, up = adapted_linear(x, weight, None, adapter).chunk(2, dim=1)
    return F.gelu(gate, approximate="tanh") * up


def rotate_and_store_torch(
    sums: Tensor,
    cos_sin: Tensor,
    norm: QKNorm,
    rows: Rows,
    cache: Tensor,
    fp8: Fp8Format | None = None,
    gates: int = 0,
) -> Tensor:
    _, kv_heads, block_size, k_and_v = cache.shape
    heads = sums.sum(0).unflatten(1, (-1, k_and_v // 2))
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if gates:
        q = q[:, ::2]
    if norm.q_weight is not None and norm.k_weight is not None:
        q = F.rms_norm(q, q.shape[2:], norm.q_weight + norm.zero_centered, norm.eps)
        k = F.rms_norm(k, k.shape[2:], norm.k_weight + norm.zero_centered, norm.eps)
    lengths = rows.lengths[: len(heads)]
    positions = (lengths - 1).clamp(min=0)
    rope_positions = positions
    if rows.rope_shifts is not None:
        rope_positions = (positions + rows.rope_shifts[: len(heads)]).clamp(min=0)
    cos, sin = cos_sin[rope_positions, None].chunk(2, dim=2)

    def rotate(x: Tensor) -> Tensor:
        first, second, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=2)
        rotated = first * cos - second * sin, second * cos + first * sin
        return torch.cat([*rotated, rest], 2).to(x.dtype)

    q = rotate(q)
    k = rotate(k)
    if fp8:
        q, k = fp8.mixed(q, k)
        q = q * fp8.key_scale
        k = to_fp8(k, fp8.key_scale)
        v = to_fp8(v, fp8.value_scale)
    blocks = rows.block_table[rows.requests[: len(heads)], positions // block_size]
    used = lengths > 0
    cache[blocks[used], :, positions[used] % block_size] = torch.cat([k, v], 2)[used]
    return q


def attend_torch(
    queries: Tensor,
    cache: Tensor,
    rows: Rows,
    work: Work,
    scoring: Scoring,
    width: int = 1,
    value_scale: Tensor | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    block_size = cache.shape[2]
    lengths = rows.lengths[: len(queries)]
    tokens = torch.arange(max(1, int(lengths.max())))
    sources = torch.from_numpy(_source_rows(work, lengths.tolist(), len(tokens), scoring.window))
    visible = (sources >= 0) & (tokens < lengths[:, None])
    if scoring.window:
        visible &= tokens >= lengths[:, None] - scoring.window
    blocks = rows.block_table[rows.requests[sources], tokens // block_size]
    cached = cache[blocks, :, tokens % block_size].to(queries.dtype)
    cached[~visible] = 0  # Slots that were never written may hold NaN.
    keys, values = cached.transpose(1, 2).chunk(2, dim=3)
    if value_scale is not None:
        values = values * value_scale
    inputs = queries[:, :, None], keys, values, visible[:, None, None]
    output = attend_with_mask(*inputs, scoring.scale, scoring.sinks).flatten(1)
    return output if gates is None else output * gates.sum(0).flatten(1).sigmoid()


def _source_rows(work: Work, lengths: list[int], longest: int, window: int | None) -> np.ndarray:
    """Return, for each row and token, the row whose blocks its chunk reads, or -1 without one."""
    sources = np.full((len(lengths), longest), -1)
    for row, siblings, start, end, _ in work.table[: int(work.chunk_count)].tolist():
        skipped = max(0, lengths[row] - window) if window else 0
        sources[row : row + siblings, skipped + start : skipped + end] = row
    return sources


def draw_torch(
    logits: Tensor,
    positions: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    scale: float = 1.0,
    allowed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Draw as the kernel does, a block and then a token in it, but with numpy's noise."""
    logits = logits.float() * scale
    source = logits if allowed is None else allowed
    size = min(sampling.BLOCK_SIZE, source.shape[1])
    blocks = F.pad(source, (0, -source.shape[1] % size), value=-torch.inf).unflatten(1, (-1, size))
    counters = zip(seeds[requests].tolist(), positions.tolist(), strict=True)
    generators = (np.random.default_rng([seed % 2**64, position]) for seed, position in counters)
    noise = torch.from_numpy(np.stack([g.gumbel(size=sum(blocks.shape[1:])) for g in generators]))
    block = (blocks.logsumexp(2) + noise[:, size:]).argmax(1)
    within = (blocks[torch.arange(len(block)), block] + noise[:, :size]).argmax(1)
    drawn = (block * size + within).clamp(max=source.shape[1] - 1)
    tokens = torch.where(temperatures[requests] == 0, source.argmax(1), drawn)[:, None]
    return tokens, logits.log_softmax(1).gather(1, tokens)


def learn_torch(table: Tensor, texts: Tensor, spans: Spans, longest: int, time: int) -> None:
    inside = torch.arange(longest) < (spans.ends - spans.starts)[:, None]
    span, offset = inside.nonzero(as_tuple=True)
    rows = spans.rows[span]
    positions = spans.starts[span] + offset
    stamps = (time + offset) << (CHECK_BITS + TOKEN_BITS)
    tokens = texts[rows, positions] % 2**TOKEN_BITS
    for length, slots, checks in _suffix_hashes(texts, rows, positions, spans.scopes[span]):
        known = positions >= length
        entries = stamps | (checks << TOKEN_BITS) | tokens
        table.scatter_reduce_(0, slots[known], entries[known], "amax")


def draft_torch(table: Tensor, texts: Tensor, scopes: Tensor, ends: Tensor, count: int) -> None:
    rows = torch.arange(len(texts))
    for index in range(count):
        tokens = torch.zeros_like(rows)
        for _, slots, checks in _suffix_hashes(texts, rows, ends + index, scopes):
            entries = table[slots]
            found = (entries >> TOKEN_BITS) % 2**CHECK_BITS == checks
            tokens = torch.where(found, entries % 2**TOKEN_BITS, tokens)
        texts[rows, ends + index] = tokens.to(texts.dtype)


def _suffix_hashes(
    texts: Tensor, rows: Tensor, positions: Tensor, scopes: Tensor
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield the length, slots and checks of each suffix before these positions, shortest first."""
    hashed = scopes
    for length in range(1, CONTEXT + 1):
        hashed = (hashed ^ texts[rows, (positions - length).clamp(min=0)]) * ngrams.MULTIPLIER
        if length <= ngrams.SHORT or length == CONTEXT:
            slots = (hashed >> (64 - SLOT_BITS)) % 2**SLOT_BITS
            checks = (hashed >> (64 - SLOT_BITS - CHECK_BITS)) % 2**CHECK_BITS
            yield length, slots, checks


add_and_norm = by_device(cpu=add_and_norm_torch, gpu=norm.add_and_norm)
split_linear = by_device(cpu=split_linear_torch, gpu=linear.split_linear)
split_linears = by_device(cpu=split_linears_torch, gpu=linear.split_linears)
gated_linear = by_device(cpu=gated_linear_torch, gpu=linear.gated_linear)
rotate_and_store = by_device(cpu=rotate_and_store_torch, gpu=kv_cache.rotate_and_store)
attend = by_device(cpu=attend_torch, gpu=attention.attend)
draw = by_device(cpu=draw_torch, gpu=sampling.draw)
learn = by_device(cpu=learn_torch, gpu=ngrams.learn)
draft = by_device(cpu=draft_torch, gpu=ngrams.draft)
