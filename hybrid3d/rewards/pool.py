"""Calling the reward function in worker processes, in parallel and under a time limit."""

import os
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from multiprocessing import Pipe
from typing import Any, NamedTuple

from hybrid3d.config import Config
from hybrid3d.errors import InputError, RunError
from hybrid3d.processes import kill_group
from hybrid3d.rewards.worker import DONE, FAILED, TIMED_OUT

KEYWORDS = ["data_source", "solution_str", "ground_truth", "extra_info"]
ASYNC_CALLS = 64  # at once in each worker
GRACE_S = 1.0  # for a worker to report an async call's timeout by itself


class Call(NamedTuple):
    where: str
    arguments: dict[str, Any]
    result: "Future[Any]"


class RewardPool:
    """A call's future gives its details, None if it timed out, or a RunError."""

    def __init__(self, config: Config, ranks_per_node: int) -> None:
        reward, function = config.reward, config.reward.custom_reward_function
        self.batch_form = bool(function.path) and reward.reward_manager.name == "batch"
        self._keywords = [f"{keyword}s" for keyword in KEYWORDS] if self.batch_form else KEYWORDS
        self._extra = function.reward_kwargs if function.path else {}
        where = (
            (function.path, function.name)
            if function.path
            else ("pkg://hybrid3d.rewards", "compute_score")
        )
        self._greeting = *where, [*self._keywords, *self._extra], reward.timeout
        self._timeout = reward.timeout
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._workers: set[_Worker] = set()
        self._closed = False
        cores = len(os.sched_getaffinity(0)) // ranks_per_node
        count = 1 if self.batch_form else reward.num_workers or min(max(cores, 2), 8)
        self._ready: list[Future[None]] = [
            Future() for _ in range(count * config.needs_rule_reward)
        ]
        for ready in self._ready:
            threading.Thread(target=self._serve, args=[ready], daemon=True).start()

    def wait_until_ready(self) -> None:
        """Raises an InputError if the function cannot be loaded."""
        for ready in self._ready:
            ready.result()

    def submit(self, where: str, *values: Any) -> "Future[Any]":
        """`values` are the four of KEYWORDS, as lists in the batch form."""
        call = Call(where, dict(zip(self._keywords, values, strict=True)) | self._extra, Future())
        self._calls.put(call)
        return call.result

    def close(self) -> None:
        self._closed = True
        for _ in self._ready:
            self._calls.put(None)
        for worker in list(self._workers):
            kill_group(worker.process)

    def _start_worker(self) -> "_Worker":
        if self._closed:
            raise InputError("the run has ended")
        worker = _Worker()
        self._workers.add(worker)
        worker.greet(self._greeting)
        return worker

    def _serve(self, ready: "Future[None]") -> None:
        try:
            worker = self._start_worker()
        except Exception as error:
            return ready.set_exception(error)
        ready.set_result(None)
        while calls := self._take(ASYNC_CALLS if worker.is_async else 1):
            try:
                worker = self._complete(worker, calls)
            except Exception as error:  # the worker died, or could not be started again
                cause = "its process died" if isinstance(error, EOFError | OSError) else error
                for call in calls:
                    if not call.result.done():
                        call.result.set_exception(_failure(call, cause))

    def _take(self, most: int) -> list[Call]:
        calls: list[Call] = []
        while len(calls) < most:
            try:
                if (call := self._calls.get(block=not calls)) is None:
                    return []
            except queue.Empty:
                break
            calls.append(call)
        return calls

    def _complete(self, worker: "_Worker", calls: list[Call]) -> "_Worker":
        """Settle every call. Returns the worker to go on with."""
        if not (stuck := worker.run(calls, self._timeout + GRACE_S * worker.is_async)):
            return worker
        kill_group(worker.process)
        self._workers.discard(worker)
        if len(calls) == 1:
            stuck.pop().result.set_result(None)
        worker = self._start_worker()
        for call in stuck:  # one of them blocked the event loop; alone, each shows if it did
            worker = self._complete(worker, [call])
        return worker


def _failure(call: Call, cause: object) -> RunError:
    return RunError(f"the reward function failed on {call.where}: {cause}")


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        command = [sys.executable, "-u", "-m", "hybrid3d.rewards.worker", str(theirs.fileno())]
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
        )
        theirs.close()
        self.is_async = False

    def greet(self, greeting: tuple[Any, ...]) -> None:
        try:
            self._connection.send(greeting)
            status, answer = self._connection.recv()
        except (EOFError, OSError):
            status, answer = FAILED, f"custom_reward_function.path: importing {greeting[0]} exits"
        if status == FAILED:
            raise InputError(answer)
        self.is_async = answer

    def run(self, calls: list[Call], seconds: float) -> list[Call]:
        """Settle the calls that are answered in time, and return the others."""
        self._connection.send([call.arguments for call in calls])
        waiting, deadline = dict(enumerate(calls)), time.monotonic() + seconds
        while waiting and self._connection.poll(max(0, deadline - time.monotonic())):
            index, status, answer = self._connection.recv()
            call = waiting.pop(index)
            if status == DONE:
                call.result.set_result(answer)
            elif status == TIMED_OUT:
                call.result.set_result(None)
            else:
                call.result.set_exception(_failure(call, f"\n{answer}"))
        return list(waiting.values())
