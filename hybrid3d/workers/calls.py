"""A call keeps its state here over all its attempts, and fails with one of these errors."""

import asyncio
import itertools
import random
from typing import Any

from hybrid3d.workers.messages import Request, encode

FIRST_BACK_OFF_S = 0.5
LONGEST_BACK_OFF_S = 30.0
ENDED = "the run has ended"
DIED = "its process died"

_numbers = itertools.count()


class CallFailed(Exception):
    """One attempt at a call has failed, and the message says why."""


class WorkerDied(CallFailed, ConnectionError):
    """The process has ended before it answered."""


class Disturbed(Exception):
    """The process has been lost while it ran several calls, any of which may be to blame."""


class Call:
    """A call is made once by `WorkerPool.run`, and may be given to it again after a failure."""

    result: "asyncio.Future[Any]"  # of the current attempt
    timer: asyncio.TimerHandle

    def __init__(self, payload: Any, timeout_s: float) -> None:
        """Pickle the payload, or raise a CallFailed if that is impossible."""
        self.number = next(_numbers)  # The oldest call is served first, even when it is retried.
        self.timeout_s = timeout_s
        try:
            self.message = encode(Request(self.number, payload, timeout_s))
        except Exception as error:
            raise CallFailed(f"its arguments cannot be sent to its process: {error}") from error
        self.is_awaiting = False
        self.had_company = False  # so another call may have blocked its event loop, or ended it
        self.runs_alone = False

    def succeed(self, answer: Any) -> None:
        if not self.result.done():  # The caller may have been cancelled.
            self.result.set_result(answer)

    def fail(self, error: Exception) -> None:
        if not self.result.done():
            self.result.set_exception(error)


def back_off_s(failures: int) -> float:
    """Return how long to wait after so many failures in a row.

    The time doubles with each. It is partly random, so that calls that failed together do not all
    come back together.
    """
    longest = min(FIRST_BACK_OFF_S * 2 ** (failures - 1), LONGEST_BACK_OFF_S)
    return longest * random.SystemRandom().uniform(0.5, 1)
