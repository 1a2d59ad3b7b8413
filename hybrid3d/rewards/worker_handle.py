"""The rank's side of one reward worker: it sends calls, and collects their results."""

import math
import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.masking import mask_data
from hybrid3d.pinning import Snapshot
from hybrid3d.processes import WorkerProcess, stop_supervised
from hybrid3d.rewards.calls import Call
from hybrid3d.rewards.worker import ABORTED, AWAITING, FAILED, TIMED_OUT, Setup

ASYNC_CALLS = 64  # at once in each worker
GRACE_S = 1.0  # for a worker to report an async call's timeout by itself
DIED = "its process died"


class WorkerHandle:
    """One worker process, with a thread that collects its results and enforces the timeout.

    After a timeout the worker takes no more calls, and is killed once its other calls have ended.
    Killing it is the only way to end the subprocesses and threads that a cancelled async call
    leaves behind.
    """

    def __init__(
        self,
        timeout: float,
        requeue: Callable[[Call], None],
        on_failure: Callable[[Call, str], None],
    ) -> None:
        """`on_failure` gets each call that has failed, and `requeue` one that was not at fault."""
        self._connection, theirs = Pipe()
        with theirs:
            self.process = WorkerProcess("hybrid3d.rewards.worker", theirs.fileno())
        self.was_called = False
        self._poll_s = min(timeout, 1.0)  # no call's deadline can pass unseen within it
        self._requeue = requeue
        self._on_failure = on_failure
        self._running: dict[int, Call] = {}  # oldest first
        self._changed = threading.Condition()
        self._takes_calls = True

    def load(self, setup: Setup, seconds: float) -> Snapshot:
        """Have the process import the function, and return its code or raise an InputError."""
        importing = f"custom_reward_function.path: importing {setup.path}"
        status = FAILED
        answer: Any = f"{importing} took over {seconds:g} s"
        try:
            self._connection.send(setup)
            if self._connection.poll(seconds):
                status, answer = self._connection.recv()
        except (EOFError, OSError):
            answer = f"{importing} exits"
        if status == FAILED:
            stop_supervised(self.process)
            raise InputError(answer)
        threading.Thread(target=self._collect, daemon=True).start()
        return answer

    def wait_for_room(self) -> bool:
        """Wait until the worker can start a call, and return False if it never will again."""
        with self._changed:
            self._changed.wait_for(lambda: not self._takes_calls or self._has_room())
            return self._takes_calls

    def _has_room(self) -> bool:
        newest = next(reversed(self._running.values()), None)
        is_free = newest is None or (newest.is_awaiting and not newest.runs_alone)
        return is_free and len(self._running) < ASYNC_CALLS

    def send(self, call: Call) -> bool:
        """Start a call, or return False if the worker takes no more."""
        try:
            message = pickle.dumps(call.request)
        except Exception as error:
            call.give_up(f"its arguments cannot be sent to its process: {error}")
            return True
        with self._changed:
            if call.runs_alone:
                self._changed.wait_for(lambda: not (self._takes_calls and self._running))
            if not self._takes_calls:
                return False
            if newest := next(reversed(self._running.values()), None):
                newest.had_company = True
            call.is_awaiting, call.had_company = False, newest is not None
            call.deadline = time.monotonic() + call.request.seconds
            self._running[call.request.number] = call
            self.was_called = True
        with suppress(OSError):  # the process has died, which the other thread reports
            self._connection.send_bytes(message)
        return True

    def _collect(self) -> None:
        failure = None
        try:
            while self._collect_one():
                pass
        except Exception as error:
            failure = DIED if isinstance(error, EOFError | OSError) else repr(error)
        stop_supervised(self.process)  # first, so that its memory is free for its replacement
        with self._changed:
            self._takes_calls = False
            unanswered, self._running = self._running.values(), {}
            self._changed.notify()
        for call in unanswered:
            if call.had_company:  # Alone, it shows whether it was the one that did the harm.
                call.runs_alone = True
                self._requeue(call)
            elif failure:
                self._on_failure(call, failure)
            else:
                call.succeed(None)

    def _collect_one(self) -> bool:
        """Wait for one message, and return False when it is time to kill the process."""
        with self._changed:
            oldest = next(iter(self._running.values()), None)
            if not (oldest or self._takes_calls):
                return False
        deadline = oldest.deadline + GRACE_S * oldest.is_awaiting if oldest else math.inf
        if not self._connection.poll(max(0, min(deadline - time.monotonic(), self._poll_s))):
            return time.monotonic() < deadline
        number, status, answer = self._connection.recv()
        with self._changed:
            call = self._running[number]
            if status == AWAITING:
                call.is_awaiting = True
            else:
                del self._running[number]
            self._takes_calls &= status != TIMED_OUT
            self._changed.notify()
        answer = mask_data(answer)  # The tools' secrets may be newer than the worker.
        if status == FAILED:
            if answer.scored:
                call.keep(mask_data(answer.scored))
            self._on_failure(call, answer.cause)
        elif status == ABORTED:
            call.abort(answer)
        elif status != AWAITING:
            call.succeed(answer)
        return True
