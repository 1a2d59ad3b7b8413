"""Noticing that this rank is stuck. NCCL's own timeout aborts the process, and names no phase."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Watchdog:
    """Within a phase, `beat` must be called now and then, unless the rank is `waiting`."""

    def __init__(self) -> None:
        self.phase = "start"  # the latest, which after a failure is the one that failed
        self._armed, self._last_beat = False, time.monotonic()

    def beat(self) -> None:
        self._last_beat = time.monotonic()

    @contextmanager
    def _set(self, armed: bool) -> Iterator[None]:
        self.beat()
        before, self._armed = self._armed, armed
        try:
            yield
        finally:
            self.beat()
            self._armed = before

    @contextmanager
    def watching(self, phase: str) -> Iterator[None]:
        self.phase = phase
        with self._set(True):
            yield

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For other ranks, a reward or a disk. A rank that is stuck reports itself."""
        with self._set(False):
            yield

    def start(self, seconds: float, stuck: Callable[[], None]) -> None:
        def watch() -> None:
            while not (self._armed and time.monotonic() - self._last_beat > seconds):
                time.sleep(min(1, seconds / 20))
            stuck()

        threading.Thread(target=watch, daemon=True).start()
