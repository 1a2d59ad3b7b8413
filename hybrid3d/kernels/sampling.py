"""Drawing each row's next token, with its log-prob, in one pass over the logits.

vLLM copies the logits, adds Gumbel noise to every one, and reads them three more times for the
log-prob. Here the noise picks a block of words by its probability, and then a word within it.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes carry none.

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_WORDS = 2048


@triton.jit
def _block(logits, stride, words, row, block, BLOCK: tl.constexpr):
    word = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * stride + word, mask=word < words).to(tl.float32)
    return tl.where(word < words, values, -float("inf"))


@triton.jit
def _log_sum_exp(values):
    peak = tl.maximum(tl.max(values), -1e30)
    return peak + tl.log(tl.sum(tl.exp(values - peak)))


@triton.jit
def _noisy_best(values, seed, counters, noisy):
    uniform = (tl.randint(seed, counters).to(tl.uint32).to(tl.float64) + 0.5) / 2**32
    return tl.argmax(values - tl.where(noisy, tl.log(-tl.log(uniform)), 0), 0)


@triton.jit
def _summarize(logits, stride, words, summary, BLOCK: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    values = _block(logits, stride, words, row, block, BLOCK)
    place = summary + 2 * (row * tl.num_programs(1) + block)
    tl.store(place, _log_sum_exp(values))
    tl.store(place + 1, tl.max(values))


@triton.jit
def _draw(
    logits, stride, words, summary, blocks, requests, temperatures, seeds, positions,
    tokens, log_probs, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    request, each = tl.load(requests + row), tl.arange(0, BLOCKS)
    noisy = tl.load(temperatures + request) != 0
    seed = tl.load(seeds + request)
    first_counter = tl.load(positions + row).to(tl.int64) * (BLOCKS + BLOCK)
    place = summary + 2 * (row * blocks + each)
    masses = tl.load(place, mask=each < blocks, other=-float("inf"))
    peaks = tl.load(place + 1, mask=each < blocks, other=-float("inf"))
    block = _noisy_best(tl.where(noisy, masses, peaks), seed, first_counter + each, noisy)
    values = _block(logits, stride, words, row, block, BLOCK)
    within = _noisy_best(values, seed, first_counter + BLOCKS + tl.arange(0, BLOCK), noisy)
    token = tl.minimum(block * BLOCK + within, words - 1)  # NaN could pick the padding
    picked = tl.load(logits + row * stride + token).to(tl.float32)
    tl.store(tokens + row, token)
    tl.store(log_probs + row, picked - _log_sum_exp(masses))


def draw(
    logits: Tensor, positions: Tensor, requests: Tensor, temperatures: Tensor, seeds: Tensor
) -> tuple[Tensor, Tensor]:
    """Tokens and log-probs, each [rows, 1]. A row's noise depends on its seed and position alone.

    `requests` has each row's place in `temperatures` (1, or 0 for greedy) and `seeds`.
    """
    rows, words = logits.shape
    blocks, table = triton.cdiv(words, BLOCK_WORDS), (logits, logits.stride(0), words)
    summary = logits.new_empty(rows, blocks, 2, dtype=torch.float32)
    tokens, log_probs = logits.new_empty(rows, 1, dtype=torch.int64), summary.new_empty(rows, 1)
    _summarize[(rows, blocks)](*table, summary, BLOCK_WORDS)
    _draw[(rows,)](
        *table, summary, blocks, requests, temperatures, seeds, positions, tokens, log_probs,
        BLOCK_WORDS, triton.next_power_of_2(blocks), num_warps=8,
    )  # fmt: skip
    return tokens, log_probs
