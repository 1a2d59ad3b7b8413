"""Detect that a rank is stuck or frozen. NCCL's own timeout names neither rank nor phase."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal

from hybrid3d import progress

# The mode says what counts as progress. In "beats", only calls of `beat` do. In "activity", so does
# any change in a followed thread's stack or I/O counters. In "waiting", the rank is never stuck.
Mode = Literal["beats", "activity", "waiting"]


class Watchdog:
    """Watches this rank's progress, and the next rank's heartbeat, from background threads."""

    def __init__(self) -> None:
        self.phase = "start"  # After a failure, this still names the phase that failed.
        self._mode: Mode = "waiting"
        self._beats = self._heartbeat = 0
        self._threads = [threading.main_thread()]
        self._stopped = threading.Event()

    def beat(self) -> None:
        self._beats += 1

    def follow_this_thread(self) -> None:
        """Count the calling thread's activity as the rank's progress."""
        self._threads.append(threading.current_thread())

    @contextmanager
    def _in_mode(self, mode: Mode) -> Iterator[None]:
        self.beat()
        before, self._mode = self._mode, mode
        try:
            yield
        finally:
            self.beat()
            self._mode = before

    @contextmanager
    def watching(self, phase: str) -> Iterator[None]:
        """Enter `phase`, in which the rank counts as stuck if `beat` is not called in time."""
        self.phase = phase
        with self._in_mode("beats"), progress.phase(phase):
            yield

    @contextmanager
    def watching_activity(self, phase: str | None = None) -> Iterator[None]:
        """Count any change in the followed threads' stacks or I/O counters as progress.

        This is for code that cannot call `beat`, such as a library's startup or a write to disk.
        """
        self.phase = phase or self.phase
        with self._in_mode("activity"), progress.phase(self.phase):
            yield

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Allow an unlimited wait for other ranks or for rewards, which have their own timeouts."""
        with self._in_mode("waiting"):
            yield

    def start(
        self, seconds: float, store: Any, rank: int, size: int, stuck: Callable[[str], None]
    ) -> None:
        """Start the threads that call `stuck` with a message after `seconds` without progress.

        A frozen process cannot report itself, so each rank also watches the next rank's heartbeat
        in `store`, and calls `stuck` if that stops.
        """
        tick, neighbour = min(1, seconds / 20), (rank + 1) % size
        store = store.clone()  # A long wait would block the main thread's connection.

        def exchange_heartbeats() -> None:
            with suppress(RuntimeError):  # If the store's rank has died, `watch` reports it.
                while not self._stopped.wait(seconds / 10):
                    store.add(f"heartbeat/{rank}", 1)
                    self._heartbeat = store.add(f"heartbeat/{neighbour}", 0)

        def watch() -> None:
            last: dict[str, tuple[object, int]] = {}
            # Time is counted in ticks, because the clock runs on while a whole job is suspended.
            for ticks in count():
                time.sleep(tick)
                if self._stopped.is_set():
                    return
                for name, sign in ("progress", self._progress()), ("heartbeat", self._heartbeat):
                    if name not in last or last[name][0] != sign:
                        last[name] = sign, ticks
                idle, silent = ((ticks - last[n][1]) * tick for n in ("progress", "heartbeat"))
                if max(idle, silent) > seconds:
                    return stuck(_describe(idle, silent, seconds, neighbour))

        # These need separate threads, because a frozen store blocks its clients.
        for target in exchange_heartbeats, watch:
            threading.Thread(target=target, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _progress(self) -> object:
        """Return a value that changes whenever the rank makes progress."""
        if self._mode == "waiting":
            return object()
        if self._mode == "beats":
            return self._beats
        return self._beats, [_activity(thread) for thread in self._threads if thread.is_alive()]


def _describe(idle: float, silent: float, limit: float, neighbour: int) -> str:
    """Say how long this rank has been idle, or its neighbour silent, or both.

    A rank may be idle because it waits for its neighbour, which froze after the wait had begun.
    So the neighbour is named even if it has been silent for only half of the limit.
    """
    faults = []
    if idle > limit:
        faults.append(f"made no progress for {limit:.0f} s")
    if silent > limit / 2:
        faults.append(
            f"has not heard from rank {neighbour} for {min(silent, limit):.0f} s, so that rank "
            "(or rank 0, which hosts the store) is frozen or cut off"
        )
    return ", and ".join(faults)


def _activity(thread: threading.Thread) -> object:
    frame = sys._current_frames().get(thread.ident or 0)
    stack = [(each.f_code, line) for each, line in traceback.walk_stack(frame)] if frame else []
    with suppress(OSError):  # Not every Linux kernel has I/O counters per thread.
        return stack, Path(f"/proc/self/task/{thread.native_id}/io").read_text()
    return stack
