"""A call of the reward function, and the queue in which it waits for a worker or for its retry."""

import heapq
import random
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hybrid3d.errors import RunError
from hybrid3d.rewards.results import Details
from hybrid3d.rewards.worker import Request

FIRST_BACK_OFF_S = 0.5
LONGEST_BACK_OFF_S = 30.0
ENDED = "the run has ended"


class RewardError(RunError):
    """A call has failed in every attempt, and `reward.on_error` says what follows.

    `scored` has what a batch function did return, with None for each response that it failed on.
    """

    def __init__(self, message: str, scored: list[Details | None] | None) -> None:
        super().__init__(message)
        self.scored = scored


def back_off_s(failures: int) -> float:
    """Return how long to wait after so many failures in a row.

    The time doubles with each. It is partly random, so that calls that failed together do not all
    come back together.
    """
    longest = min(FIRST_BACK_OFF_S * 2 ** (failures - 1), LONGEST_BACK_OFF_S)
    return longest * random.SystemRandom().uniform(0.5, 1)


@dataclass
class Call:
    where: str
    request: Request
    result: "Future[Any]"
    deadline: float = 0.0
    is_awaiting: bool = False
    had_company: bool = False  # so another call may have blocked its event loop, or ended it
    runs_alone: bool = False
    failures: int = 0
    scored: list[Details | None] | None = None  # by a batch function, over all attempts

    def succeed(self, answer: Any) -> None:
        with suppress(InvalidStateError):  # the caller has cancelled it
            self.result.set_result(answer)

    def keep(self, scored: list[Details | None]) -> None:
        """Keep what a batch function has returned for the responses that still lack a score."""
        earlier = self.scored or scored
        self.scored = [old or new for old, new in zip(earlier, scored, strict=True)]

    def give_up(self, cause: str) -> None:
        """Fail with an error that `reward.on_error` applies to."""
        if self.failures > 1:
            cause += f"\nIt was tried {self.failures} times; see reward.retries and reward.on_error"
        self._raise(RewardError(self._message(cause), self.scored))

    def abort(self, cause: object) -> None:
        """Fail with an error that ends the run, because no later call could succeed either."""
        self._raise(RunError(self._message(cause)))

    def _message(self, cause: object) -> str:
        return f"the reward function failed on {self.where}: {cause}"

    def _raise(self, error: RunError) -> None:
        with suppress(InvalidStateError):
            self.result.set_exception(error)


class CallQueue:
    """Hands out the oldest call that is due. One that backs off takes up no worker meanwhile."""

    def __init__(self) -> None:
        self._due: list[tuple[int, Call]] = []  # a heap, by the request's number
        self._delayed: list[tuple[float, int, Call]] = []  # a heap, by the time
        self._changed = threading.Condition()
        self._closed = False

    def put(self, call: Call, delay_s: float = 0.0) -> None:
        with self._changed:
            if self._closed:
                return call.abort(ENDED)
            heapq.heappush(self._delayed, (time.monotonic() + delay_s, call.request.number, call))
            self._changed.notify_all()

    def get(self) -> Call | None:
        """Wait for a call, or return None once the queue is closed."""
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                while self._delayed and self._delayed[0][0] <= now:
                    _, number, call = heapq.heappop(self._delayed)
                    heapq.heappush(self._due, (number, call))
                if self._due:
                    return heapq.heappop(self._due)[1]
                self._changed.wait(self._delayed[0][0] - now if self._delayed else None)
        return None

    def close(self) -> None:
        """Fail the calls that wait, and any that come later."""
        with self._changed:
            self._closed = True
            waiting = [call for _, call in self._due] + [call for _, _, call in self._delayed]
            self._changed.notify_all()
        for call in waiting:
            call.abort(ENDED)
