"""Calling the reward function in worker processes, in parallel, with a time limit and retries."""

import itertools
import os
import threading
from concurrent.futures import Future
from typing import Any

from hybrid3d.config import Config
from hybrid3d.errors import InputError, RunError
from hybrid3d.masking import known_replacements
from hybrid3d.pinning import Snapshot
from hybrid3d.processes import stop_supervised
from hybrid3d.rewards.calls import ENDED, Call, CallQueue, back_off_s
from hybrid3d.rewards.worker import Request, Setup
from hybrid3d.rewards.worker_handle import DIED, WorkerHandle

IMPORT_TIMEOUT_S = 1800.0  # enough to load a judge model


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
        self._retries = reward.retries
        self._calls = CallQueue()
        self._numbers = itertools.count()
        self._workers: set[WorkerHandle] = set()
        self._code: Snapshot | None = None  # as the first worker has loaded it
        self._lock = threading.Lock()  # so that no worker starts unseen while the pool closes
        self._closed = threading.Event()
        cores = len(os.sched_getaffinity(0)) // ranks_per_node
        count = 1 if self.batch_form else reward.num_workers or min(max(cores, 2), 8)
        if not config.needs_rule_reward:
            count = 0
        self._ready: list[Future[None]] = [Future() for _ in range(count)]
        for ready in self._ready:
            threading.Thread(target=self._serve, args=[ready], daemon=True).start()

    def wait_until_ready(self) -> None:
        """Wait for the workers to load the function, and raise an InputError if they cannot."""
        for ready in self._ready:
            ready.result()

    def check_start(self) -> None:
        """Raise the InputError of a worker that has already failed to load the function."""
        for ready in self._ready:
            if ready.done():
                ready.result()

    def submit(self, where: str, *values: Any) -> "Future[Any]":
        """Queue a call of the reward function, and return a future of its result.

        `values` are data_source, solution_str, ground_truth and extra_info, and `where` names the
        row in errors. The future gives a dict with a "score", or None after a timeout. It raises a
        RewardError once `reward.retries` are used up, and a plain RunError if the pool cannot go
        on. For a batch function each argument and the result are lists, and the timeout is
        multiplied by their length.
        """
        responses = len(values[1]) if self.batch_form else 1
        request = Request(next(self._numbers), values, responses, self._timeout * max(responses, 1))
        call = Call(where, request, Future())
        self._calls.put(call)
        return call.result

    def close(self) -> None:
        """Kill the workers and their subprocesses, and fail the calls that have not finished."""
        with self._lock:
            self._closed.set()
            workers = list(self._workers)
        self._calls.close()
        stop_supervised(*(worker.process for worker in workers))

    def _after_failure(self, call: Call, cause: str) -> None:
        """Make a call again after a back-off, or fail it if its retries are used up."""
        call.failures += 1
        if call.scored and all(call.scored):
            call.succeed(call.scored)
        elif call.failures > self._retries and not self._closed.is_set():
            call.give_up(cause)
        else:
            self._calls.put(call, back_off_s(call.failures))

    def _start_worker(self) -> WorkerHandle:
        with self._lock:
            if self._closed.is_set():
                raise InputError(ENDED)
            self._workers = {each for each in self._workers if each.process.returncode is None}
            worker = WorkerHandle(self._timeout, self._calls.put, self._after_failure)
            self._workers.add(worker)
        setup = self._setup._replace(code=self._code, secrets=known_replacements())
        self._compare_code(worker.load(setup, IMPORT_TIMEOUT_S))
        return worker

    def _compare_code(self, loaded: Snapshot) -> None:
        """Keep the first worker's code, and refuse other code in one that started beside it."""
        with self._lock:
            self._code = first = self._code or loaded
        for path, source in first.sources.items():
            if loaded.sources.get(path, source) != source:
                raise InputError(f"{path} was changed while the reward's workers were starting")

    def _replace_worker(self) -> WorkerHandle:
        """Start a worker. Importing a reward may need its judge, so this too is retried."""
        for failures in range(1, self._retries + 1):
            try:
                return self._start_worker()
            except InputError:
                self._closed.wait(back_off_s(failures))
        return self._start_worker()

    def _serve(self, ready: "Future[None]") -> None:
        """Feed calls to one worker, and to its replacements, until the pool closes."""
        try:
            worker = self._start_worker()
            ready.set_result(None)
            unused = 0  # the workers in a row that have died before their first call
            while True:
                if not worker.wait_for_room():
                    unused = 0 if worker.was_called else unused + 1
                    if unused > self._retries:
                        raise RunError(DIED)
                    worker = self._replace_worker()
                elif (call := self._calls.get()) is None:
                    return
                elif not worker.send(call):
                    self._calls.put(call)
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
            while call := self._calls.get():
                call.abort(error)
