"""Holds the reward calls of all ranks together under `reward.max_concurrent`."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

POLL_S = 0.005  # for the rank that is next in line; those behind it ask less often
LONGEST_POLL_S = 0.1


class CallLimit:
    """This is a semaphore in the job's key-value store, which admits the ranks in turn.

    A call takes a numbered ticket, and starts once all but `limit` of the tickets up to its own
    have been returned. A rank waits with only one ticket at a time, however long its queue is.
    """

    def __init__(self, limit: int | None, store: Any = None) -> None:
        """Without a `store`, the limit holds for this process alone."""
        self._limit = limit
        self._store = store.clone() if limit and store else None  # The main thread's may block.
        self._own_counters: Counter[str] = Counter()
        self._next_in_line = asyncio.Lock()
        self._has_returned = asyncio.Event()
        self._is_closed = False

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[None]:
        """Wait until the job has room for another call, and count the block as one."""
        if self._limit is None or self._is_closed:
            yield
            return
        async with self._next_in_line:
            await self._wait_for_room(self._limit)
        try:
            yield
        finally:
            self._add("returned", 1)
            self._has_returned.set()

    def close(self) -> None:
        """Let all waiting calls through, so that the closed pool can refuse them."""
        self._is_closed = True

    async def _wait_for_room(self, limit: int) -> None:
        ticket = self._add("taken", 1)
        while not self._is_closed and (ahead := ticket - limit - self._add("returned", 0)) > 0:
            self._has_returned.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(POLL_S * ahead, LONGEST_POLL_S)):
                    await self._has_returned.wait()

    def _add(self, counter: str, amount: int) -> int:
        if self._store and not self._is_closed:  # The store's host may have ended by now.
            return self._store.add(f"reward_calls/{counter}", amount)
        self._own_counters[counter] += amount
        return self._own_counters[counter]
