"""Sample each request's next token, and compute its log-prob, in one pass over the logits.

vLLM copies the logits, adds Gumbel noise to every one, and reads them three more times for the
log-prob. Here the noise picks a block of the vocabulary by its probability, and then a token within
that block. Its torch twin is in `decode/step.py`.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 2048  # A block has this many entries of the vocabulary.


@triton.jit
def _load_block(logits, stride, vocab_size, scale, row, block, BLOCK: tl.constexpr):
    ids = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * stride + ids, mask=ids < vocab_size).to(tl.float32)
    return tl.where(ids < vocab_size, values * scale, -float("inf"))


@triton.jit
def _logsumexp(values):
    largest = tl.maximum(tl.max(values), -1e30)
    return largest + tl.log(tl.sum(tl.exp(values - largest)))


@triton.jit
def _gumbel_argmax(values, seed, counters, noisy):
    uniform = (tl.randint(seed, counters).to(tl.uint32).to(tl.float64) + 0.5) / 2**32
    return tl.argmax(values - tl.where(noisy, tl.log(-tl.log(uniform)), 0), 0)


@triton.jit
def _block_stats_kernel(logits, stride, vocab_size, scale, stats, BLOCK: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    values = _load_block(logits, stride, vocab_size, scale, row, block, BLOCK)
    pointer = stats + 2 * (row * tl.num_programs(1) + block)
    tl.store(pointer, _logsumexp(values))
    tl.store(pointer + 1, tl.max(values))


# A burst's positions are the rows of one tensor, so their alignment changes from step to step.
@triton.jit(do_not_specialize_on_alignment=["requests", "positions"])
def _draw_kernel(
    logits, stride, vocab_size, scale, stats, full_stats, blocks, requests, temperatures, seeds,
    positions, tokens, log_probs, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    request, block_ids = tl.load(requests + row), tl.arange(0, BLOCKS)
    noisy = tl.load(temperatures + request) != 0
    seed = tl.load(seeds + request)
    first_counter = tl.load(positions + row).to(tl.int64) * (BLOCKS + BLOCK)
    offsets, exists = 2 * (row * blocks + block_ids), block_ids < blocks
    lses = tl.load(stats + offsets, mask=exists, other=-float("inf"))
    maxima = tl.load(stats + offsets + 1, mask=exists, other=-float("inf"))
    block = _gumbel_argmax(tl.where(noisy, lses, maxima), seed, first_counter + block_ids, noisy)
    values = _load_block(logits, stride, vocab_size, scale, row, block, BLOCK)
    within = _gumbel_argmax(values, seed, first_counter + BLOCKS + tl.arange(0, BLOCK), noisy)
    token = tl.minimum(block * BLOCK + within, vocab_size - 1)  # NaN logits could pick the padding.
    picked = tl.load(logits + row * stride + token).to(tl.float32) * scale
    tl.store(tokens + row, token)
    full_lses = tl.load(full_stats + offsets, mask=exists, other=-float("inf"))
    tl.store(log_probs + row, picked - _logsumexp(full_lses))


def _block_stats(logits: Tensor, scale: float) -> Tensor:
    """Return the log-sum-exp and the maximum of each block of each row, as [rows, blocks, 2]."""
    rows, vocab_size = logits.shape
    blocks = triton.cdiv(vocab_size, BLOCK_SIZE)
    stats = logits.new_empty(rows, blocks, 2, dtype=torch.float32)
    _block_stats_kernel[rows, blocks](
        logits, logits.stride(0), vocab_size, scale, stats, BLOCK_SIZE
    )
    return stats


def draw(
    logits: Tensor,
    positions: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    scale: float = 1.0,
    allowed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Sample a token from each row of `logits`. Return the tokens and log-probs, each [rows, 1].

    `requests` gives each row's index into `temperatures` (1, or 0 for greedy) and `seeds`. A row's
    noise depends only on its seed and position, so the rest of the batch does not affect it.
    The logits are multiplied by `scale` in fp32, as the trainer's are. `allowed` is the scaled
    logits with -inf for the tokens that top-k and top-p exclude. It limits what is sampled, and
    leaves the log-probs those of the whole vocabulary.
    """
    full_stats = _block_stats(logits, scale)
    source = logits
    stats = full_stats
    if allowed is not None:
        source = allowed
        scale = 1.0
        stats = _block_stats(allowed, scale)
    (rows, vocab_size), blocks = logits.shape, stats.shape[1]
    tokens, log_probs = logits.new_empty(rows, 1, dtype=torch.int64), stats.new_empty(rows, 1)
    _draw_kernel[(rows,)](
        source, source.stride(0), vocab_size, scale, stats, full_stats, blocks, requests,
        temperatures, seeds, positions, tokens, log_probs, BLOCK_SIZE,
        triton.next_power_of_2(blocks), num_warps=8,
    )  # fmt: skip
    return tokens, log_probs
