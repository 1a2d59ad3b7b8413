"""A kernel that compiles quickly, and only for a positive value."""

import triton.language as tl


def fill(out, VALUE: tl.constexpr):
    tl.static_assert(VALUE > 0)
    tl.store(out, VALUE)
