"""Calling the reward function in worker processes, in parallel and under a time limit."""

import itertools
import math
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any

from hybrid3d.config import Config
from hybrid3d.errors import InputError, RunError
from hybrid3d.processes import start_worker, stop_supervised
from hybrid3d.rewards.worker import AWAITING, FAILED, TIMED_OUT, Request, Setup

ASYNC_CALLS = 64  # at once in each worker
GRACE_S = 1.0  # for a worker to report an async call's timeout by itself
IMPORT_TIMEOUT_S = 1800.0  # enough to load a judge model
ENDED = "the run has ended"


@dataclass
class Call:
    where: str
    request: Request
    result: "Future[Any]"
    deadline: float = 0.0
    is_awaiting: bool = False
    had_company: bool = False  # so another call may have blocked its event loop
    runs_alone: bool = False

    def succeed(self, answer: Any) -> None:
        with suppress(InvalidStateError):  # the caller has cancelled it
            self.result.set_result(answer)

    def fail(self, cause: object) -> None:
        error = RunError(f"the reward function failed on {self.where}: {cause}")
        with suppress(InvalidStateError):
            self.result.set_exception(error)


class RewardPool:
    """A pool of worker processes that call the reward function under a timeout."""

    def __init__(self, config: Config, ranks_per_node: int) -> None:
        reward, function = config.reward, config.reward.custom_reward_function
        self._setup = (
            Setup(function.path, function.name, reward.reward_manager.name, function.reward_kwargs)
            if function.path
            else Setup("pkg://hybrid3d.rewards", "compute_score", "naive", {})
        )
        self.batch_form = self._setup.manager == "batch"
        self._timeout = reward.timeout
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._workers: set[_Worker] = set()
        self._lock = threading.Lock()  # so that no worker starts unseen while the pool closes
        self._closed = False
        cores = len(os.sched_getaffinity(0)) // ranks_per_node
        count = 1 if self.batch_form else reward.num_workers or min(max(cores, 2), 8)
        self._ready: list[Future[None]] = [
            Future() for _ in range(count * config.needs_rule_reward)
        ]
        for ready in self._ready:
            threading.Thread(target=self._serve, args=[ready], daemon=True).start()

    def wait_until_ready(self) -> None:
        """Wait for the workers to load the function, and raise an InputError if they cannot."""
        for ready in self._ready:
            ready.result()

    def submit(self, where: str, *values: Any) -> "Future[Any]":
        """Queue a call of the reward function, and return a future of its result.

        `values` are data_source, solution_str, ground_truth and extra_info, and `where` names the
        row in errors. The future gives a dict with a "score", gives None after a timeout, or raises
        a RunError. For a batch function each argument and the result are lists, and the timeout is
        multiplied by their length.
        """
        responses = len(values[1]) if self.batch_form else 1
        request = Request(next(self._numbers), values, responses, self._timeout * max(responses, 1))
        self._enqueue(call := Call(where, request, Future()))
        return call.result

    def close(self) -> None:
        """Kill the workers and their subprocesses, and fail the calls that have not finished."""
        with self._lock:
            self._closed = True
            workers = list(self._workers)
        for _ in self._ready:
            self._calls.put(None)
        stop_supervised(*(worker.process for worker in workers))

    def _enqueue(self, call: Call) -> None:
        if self._closed:
            call.fail(ENDED)
        else:
            self._calls.put(call)

    def _start_worker(self) -> "_Worker":
        with self._lock:
            if self._closed:
                raise InputError(ENDED)
            self._workers = {each for each in self._workers if each.process.returncode is None}
            self._workers.add(worker := _Worker(self._timeout, self._enqueue))
        worker.load(self._setup)
        return worker

    def _serve(self, ready: "Future[None]") -> None:
        """Feed calls to one worker, and to its replacements, until the pool closes."""
        try:
            worker = self._start_worker()
            ready.set_result(None)
            while True:
                if not worker.wait_for_room():
                    if not worker.was_called:
                        raise RunError("its process died")
                    worker = self._start_worker()
                elif (call := self._calls.get()) is None:
                    return
                elif not worker.send(call):
                    self._enqueue(call)
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
            while call := self._calls.get():
                call.fail(error)


class _Worker:
    """One worker process, with a thread that collects its results and enforces the timeout.

    After a timeout the worker takes no more calls, and is killed once its other calls have ended.
    Killing it is the only way to end the subprocesses and threads that a cancelled async call
    leaves behind.
    """

    def __init__(self, timeout: float, retry: Callable[[Call], None]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self.process = start_worker("hybrid3d.rewards.worker", theirs.fileno())
        self.was_called = False
        self._poll_s = min(timeout, 1.0)  # no call's deadline can pass unseen within it
        self._retry = retry
        self._running: dict[int, Call] = {}  # oldest first
        self._changed = threading.Condition()
        self._takes_calls = True

    def load(self, setup: Setup) -> None:
        """Have the process import the function, and raise an InputError if it cannot."""
        importing = f"custom_reward_function.path: importing {setup.path}"
        status, problem = FAILED, f"{importing} took over {IMPORT_TIMEOUT_S:g} s"
        try:
            self._connection.send(setup)
            if self._connection.poll(IMPORT_TIMEOUT_S):
                status, problem = self._connection.recv()
        except (EOFError, OSError):
            problem = f"{importing} exits"
        if status == FAILED:
            stop_supervised(self.process)
            raise InputError(problem)
        threading.Thread(target=self._collect, daemon=True).start()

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
            call.fail(f"its arguments cannot be sent to its process: {error}")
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
            failure = "its process died" if isinstance(error, EOFError | OSError) else repr(error)
        stop_supervised(self.process)  # first, so that its memory is free for its replacement
        with self._changed:
            self._takes_calls = False
            unanswered, self._running = self._running.values(), {}
            self._changed.notify()
        for call in unanswered:
            if failure:
                call.fail(failure)
            elif call.had_company:  # alone, it shows whether it was the one that blocked the loop
                call.runs_alone = True
                self._retry(call)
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
        if status == FAILED:
            call.fail(answer)
        elif status != AWAITING:
            call.succeed(answer)
        return True
