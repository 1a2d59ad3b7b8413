"""Measure the memory that switching between training and generation really uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

SENTINEL = 0xFF  # Memory filled with this byte reads as NaN in any float format.
SCAN_BYTES = 2**28


@contextmanager
def allocation_peak(device: torch.device) -> Iterator[Callable[[], int]]:
    """Yield a function that, after the context ends, returns the peak of new bytes allocated."""
    peak = 0
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield lambda: peak
        peak = torch.cuda.max_memory_allocated() - before
        return
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        yield lambda: peak
    results: Any = profiler.profiler
    events = sorted(results.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate((e.nbytes() for e in events if e.name() == "[memory]"), initial=0))


def bytes_touched(memory: Tensor) -> int:
    """Return the offset just past the last byte of `memory` that no longer holds SENTINEL."""
    for start in reversed(range(0, len(memory), SCAN_BYTES)):
        changed = memory[start : start + SCAN_BYTES] != SENTINEL
        if changed.any():
            return start + len(changed) - int(changed.flip(0).byte().argmax())
    return 0


def weight_memory(manager: Any, device: torch.device) -> dict[str, Any]:
    """Measure this rank's weight memory over a switch to generation and back.

    Return its peak and its size during generation, each divided by the larger of the rank's
    training and generation weights, and the bytes newly allocated. The peak counts the trainer's
    resident buffers, the `LentBlock` up to the last byte written or used as a weight, and the new
    allocations. Every rank must call this.
    """
    block = manager.block
    # Reclaiming early lets us fill the block, and keeps it from counting as a new allocation.
    assert block.reclaim()
    block.memory.fill_(SENTINEL)
    # Some models' KV cache is zeroed at each switch. Nothing reads it here, and it holds no weight.
    unzeroed = patch.object(manager.rollout, "cache_to_zero", block.memory[:0].clone())
    with unzeroed, allocation_peak(device) as allocated, manager:
        pass
    assert block.reclaim()
    touched = bytes_touched(block.memory)
    block.lend()

    start = block.memory.data_ptr()
    bound = [(p.data_ptr() - start, p.nbytes) for p in manager.weights.values()]
    lent = max((at + size for at, size in bound if 0 <= at < len(block.memory)), default=0)
    cache_start = manager.cache.data_ptr() - start
    larger = max(manager.kept_bytes, manager.shard_bytes)
    return {
        "peak_weight_ratio": (manager.kept_bytes + max(touched, lent) + allocated()) / larger,
        "generating_weight_ratio": (manager.kept_bytes + max(lent, cache_start)) / larger,
        "allocated_bytes": allocated(),
    }
