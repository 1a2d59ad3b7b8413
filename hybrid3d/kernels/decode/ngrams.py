"""A hash table from the last few tokens of a text to the token that most recently followed them.

An entry packs its time, some bits of the hash as a check, and the token into one integer, and is
written by an atomic maximum. So the latest writer wins in whatever order the programs run, and all
ranks of a TP group make the same drafts. A collision can only give a draft that is rejected.
The torch twins are in `step.py`.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

CONTEXT = 6  # the longest suffix that is looked up
SHORT = 3  # So is each suffix up to this length. The lengths between gained nothing.
SLOT_BITS = 23
CHECK_BITS = 14
TOKEN_BITS = 19
MAX_TIME = 2 ** (63 - CHECK_BITS - TOKEN_BITS)
MULTIPLIER = 0x2545F4914F6CDD1D
POSITIONS_PER_PROGRAM = 128

_CONTEXT = tl.constexpr(CONTEXT)
_SHORT = tl.constexpr(SHORT)
_SLOT_BITS = tl.constexpr(SLOT_BITS)
_SLOT_MASK = tl.constexpr(2**SLOT_BITS - 1)
_CHECK_BITS = tl.constexpr(CHECK_BITS)
_CHECK_MASK = tl.constexpr(2**CHECK_BITS - 1)
_TOKEN_BITS = tl.constexpr(TOKEN_BITS)
_TOKEN_MASK = tl.constexpr(2**TOKEN_BITS - 1)
_MULTIPLIER = tl.constexpr(MULTIPLIER)


class Spans(NamedTuple):
    """Names a range of tokens in each of several texts."""

    rows: Tensor  # each one's row among the texts
    scopes: Tensor  # A suffix is found only in texts of the same scope.
    starts: Tensor
    ends: Tensor


@triton.jit
def _slot_and_check(hashed):
    slot = (hashed >> (64 - _SLOT_BITS)) & _SLOT_MASK
    check = (hashed >> (64 - _SLOT_BITS - _CHECK_BITS)) & _CHECK_MASK
    return slot, check


# The lengths change from call to call, and must not each compile a variant.
@triton.jit(
    do_not_specialize=["stride", "time"],
    do_not_specialize_on_alignment=["rows", "scopes", "starts", "ends"],
)
def _learn_kernel(table, texts, stride, rows, scopes, starts, ends, time, POSITIONS: tl.constexpr):
    span = tl.program_id(0)
    offset = tl.program_id(1) * POSITIONS + tl.arange(0, POSITIONS)
    position = tl.load(starts + span) + offset
    inside = position < tl.load(ends + span)
    text = texts + tl.load(rows + span) * stride
    token = tl.load(text + position, inside, 0).to(tl.int64) & _TOKEN_MASK
    stamp = (time + offset).to(tl.int64) << (_CHECK_BITS + _TOKEN_BITS)
    hashed = tl.load(scopes + span) + tl.zeros([POSITIONS], tl.int64)
    for back in tl.static_range(1, _CONTEXT + 1):
        known = inside & (position >= back)
        hashed = (hashed ^ tl.load(text + position - back, known, 0)) * _MULTIPLIER
        if back <= _SHORT or back == _CONTEXT:
            slot, check = _slot_and_check(hashed)
            entry = stamp | (check << _TOKEN_BITS) | token
            tl.atomic_max(table + slot, entry, known, sem="relaxed")


@triton.jit(do_not_specialize=["stride", "count"], do_not_specialize_on_alignment=["scopes"])
def _draft_kernel(table, texts, stride, scopes, ends, count):
    row = tl.program_id(0)
    first = texts + row * stride + tl.load(ends + row)
    scope = tl.load(scopes + row)
    # The suffix stays in registers, since one thread need not see another's stores.
    backs = tl.arange(0, 8)
    suffix = tl.load(first - backs, (backs >= 1) & (backs <= _CONTEXT), 0).to(tl.int64)
    for index in range(count):
        hashed = scope
        token = tl.zeros([], tl.int64)
        for back in tl.static_range(1, _CONTEXT + 1):
            hashed = (hashed ^ tl.sum(tl.where(backs == back, suffix, 0))) * _MULTIPLIER
            if back <= _SHORT or back == _CONTEXT:
                slot, check = _slot_and_check(hashed)
                entry = tl.load(table + slot)
                found = ((entry >> _TOKEN_BITS) & _CHECK_MASK) == check
                token = tl.where(found, entry & _TOKEN_MASK, token)
        tl.store(first + index, token)
        shifted = tl.sum(tl.where(backs[:, None] - 1 == backs[None, :], suffix[None, :], 0), 1)
        suffix = tl.where(backs == 1, token, shifted)


def learn(table: Tensor, texts: Tensor, spans: Spans, longest: int, time: int) -> None:
    """Enter each token of the spans under the suffixes before it.

    No span has over `longest` tokens. A token's time is `time` plus its place in its span.
    """
    grid = len(spans.rows), triton.cdiv(longest, POSITIONS_PER_PROGRAM)
    _learn_kernel[grid](table, texts, texts.stride(0), *spans, time, POSITIONS_PER_PROGRAM)


def draft(table: Tensor, texts: Tensor, scopes: Tensor, ends: Tensor, count: int) -> None:
    """Write `count` tokens after the end of each text, each following the longest known suffix.

    Each text must have at least `CONTEXT` tokens. Where no suffix is known, the draft is token 0.
    """
    _draft_kernel[(len(texts),)](table, texts, texts.stride(0), scopes, ends, count, num_warps=1)
