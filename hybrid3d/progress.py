"""Records what this process is doing and how far it has come, for `display.py` to show.

Any layer may open a phase and count in it. Nothing here prints, locks or communicates.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

# The watchdog and the metrics name phases as verl does. These are their titles for people.
TITLES = {
    "start": "starting",
    "data": "batching the rows",
    "gen": "generating",
    "reward": "scoring",
    "old_log_prob": "computing old log-probs",
    "ref": "running the reference",
    "teacher": "running the teacher",
    "values": "computing values",
    "adv": "computing advantages",
    "update_actor": "updating the actor",
    "update_critic": "updating the critic",
    "metrics": "computing metrics",
    "dump_rollout_generations": "writing the responses",
    "testing": "validating",
    "save_checkpoint": "saving",
}
OTHER_RANKS = "waiting for the other ranks"
RECENT_STEPS = 50  # Responses grow during a run, so older steps say little about the time left.


@dataclass(eq=False)
class Phase:
    """A piece of work that is under way. Its owner adds to `done`."""

    title: str  # It is empty for a phase that only counts a part of the enclosing one.
    unit: str = ""  # It is empty for a phase that counts nothing.
    total: int | None = None
    done: int = 0
    details: Callable[[], list[str]] = list  # The display's thread calls this, so it only reads.
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def figures(self) -> list[str]:
        if not self.unit:
            return self.details()
        count = f"{self.done:,}" if self.total is None else f"{self.done:,}/{self.total:,}"
        return [f"{count} {self.unit}", *self.details()]

    def counting(self, items: Iterable[T]) -> Iterator[T]:
        """Yield the items, and count each as done when the next is asked for."""
        for item in items:
            yield item
            self.done += 1


class Steps:
    """Counts a run's finished steps, and estimates the time that the others will take."""

    def __init__(self) -> None:
        self.plan(0, 0)

    def plan(self, done: int, total: int) -> None:
        self.done = done
        self.total = total
        self._step_started: float | None = None
        self._durations: deque[float] = deque(maxlen=RECENT_STEPS)
        self._mean_s: float | None = None

    def start_clock(self) -> None:
        """Note that the first step has begun. Later calls do nothing."""
        if self._step_started is None:
            self._step_started = time.monotonic()

    def finish_one(self) -> None:
        """Count a step. Its time includes any validation and save since the step before it."""
        now = time.monotonic()
        if self._step_started is not None:
            is_first = self._mean_s is None
            self._durations.append(now - self._step_started)
            self._mean_s = sum(self._durations) / len(self._durations)
            if is_first:  # It has compiled kernels, so it counts only until there is another.
                self._durations.clear()
        self._step_started = now
        self.done += 1

    def time_left(self) -> list[str]:
        """Return a figure for the time left, or none before the first step and after the last."""
        if self._mean_s is None or self.done >= self.total:
            return []
        return [f"{duration(self._mean_s * (self.total - self.done))} left"]


steps = Steps()
_open_phases: list[Phase] = []


@contextmanager
def phase(title: str = "", unit: str = "", total: int | None = None) -> Iterator[Phase]:
    """Show that this process is doing `title`, as a part of any phase that is already open."""
    opened = Phase(TITLES.get(title, title), unit, total)
    _open_phases.append(opened)
    try:
        yield opened
    finally:
        _open_phases.remove(opened)


@contextmanager
def awaiting(calls: Collection[Future[Any]], unit: str) -> Iterator[None]:
    """Count the calls that have ended, in whatever order, as a part of the enclosing phase."""
    ended: list[Future[Any]] = []  # Several threads end calls, and appending needs no lock.
    with phase(unit=unit, total=len(calls)) as shown:

        def count(call: Future[Any]) -> None:
            ended.append(call)
            shown.done = len(ended)

        for call in calls:
            call.add_done_callback(count)
        yield


def open_phases() -> Sequence[Phase]:
    """Return the phases that are under way, the outermost first."""
    return tuple(_open_phases)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {seconds} s"
    return f"{seconds} s"
