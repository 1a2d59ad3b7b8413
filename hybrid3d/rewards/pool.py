"""The reward function is called in a worker pool, in the background, and retried if it fails."""

import asyncio
import os
import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

from hybrid3d.config import Config
from hybrid3d.errors import InputError, RunError
from hybrid3d.masking import mask_data
from hybrid3d.rewards.results import Details, valid_text
from hybrid3d.rewards.service import Arguments, PartlyScored, RewardFunction, RewardService
from hybrid3d.workers.calls import ENDED, Call, CallFailed
from hybrid3d.workers.pool import WorkerPool
from hybrid3d.workers.starters import Starter

CLOSE_TIMEOUT_S = 10

Scored = list[Details | None]


class RewardError(RunError):
    """A call has failed in every attempt, and `reward.on_error` says what follows.

    `scored` has what a batch function did return, with None for each response that it failed on.
    """

    def __init__(self, message: str, scored: Scored | None) -> None:
        super().__init__(message)
        self.scored = scored


class RewardPool:
    """This runs a `WorkerPool` of the reward function on an event loop in a thread of its own."""

    def __init__(self, config: Config, ranks_per_node: int) -> None:
        function = _reward_function(config)
        self.batch_form = function.manager == "batch"
        self._timeout_s = config.reward.timeout
        self._retries = config.reward.retries
        loading = f"custom_reward_function.path: importing {function.path}"
        starter = Starter(partial(RewardService, function), loading)
        count = _worker_count(config, self.batch_form, ranks_per_node)
        self._workers = WorkerPool(starter, count, count, self._retries)
        self._is_closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="rewards", daemon=True)
        self._ready = asyncio.run_coroutine_threadsafe(self._start(), self._loop)
        self._thread.start()

    def wait_until_ready(self) -> None:
        """Wait for the workers to load the function, and raise an InputError if they cannot."""
        self._ready.result()

    def check_start(self) -> None:
        """Raise the InputError of a worker that has already failed to load the function."""
        if self._ready.done():
            self._ready.result()

    def submit(self, where: str, *values: Any) -> "Future[Any]":
        """Queue a call of the reward function, and return a future of its result.

        `values` are data_source, solution_str, ground_truth and extra_info, and `where` names the
        row in errors. The future gives a dict with a "score", or None after a timeout. It raises a
        RewardError once `reward.retries` are used up, and a plain RunError if the pool cannot go
        on. For a batch function each argument and the result are lists, and the timeout is
        multiplied by their length.
        """
        if self._is_closed:
            refused: Future[Any] = Future()
            refused.set_exception(RunError(_message(where, ENDED)))
            return refused
        responses = len(values[1]) if self.batch_form else 1
        scoring = self._score(where, Arguments(values, responses))
        return asyncio.run_coroutine_threadsafe(scoring, self._loop)

    def close(self) -> None:
        """Kill the workers and their subprocesses, and fail the calls that have not finished."""
        if self._is_closed:
            return
        self._is_closed = True
        self._workers.close()
        asyncio.run_coroutine_threadsafe(self._stop_loop(), self._loop)
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._loop.shutdown_default_executor())
        self._loop.close()

    async def _stop_loop(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*others, return_exceptions=True)
        self._loop.stop()

    async def _start(self) -> None:
        try:
            await self._workers.start()
        except InputError as error:
            raise InputError(valid_text(str(error))) from None

    async def _score(self, where: str, arguments: Arguments) -> Any:
        try:
            call = Call(arguments, self._timeout_s * max(arguments.responses, 1))
        except CallFailed as error:
            raise RewardError(_message(where, error), None) from None
        scored: Scored | None = None  # by a batch function, over all attempts
        failures = 0
        while True:
            try:
                answer = await self._workers.run(call)
            except TimeoutError:
                return None
            except RunError as error:
                raise RunError(_message(where, error)) from None
            except CallFailed as error:
                cause = str(error)
            else:
                if not isinstance(answer, PartlyScored):
                    return mask_data(answer)  # The tools' secrets may be newer than the worker.
                scored = _filled_in(scored, mask_data(answer.scored))
                if all(scored):
                    return scored
                cause = answer.cause
            failures += 1
            if failures > self._retries:
                break
            await self._workers.back_off(failures)
        if failures > 1:
            cause += f"\nIt was tried {failures} times; see reward.retries and reward.on_error"
        raise RewardError(_message(where, cause), scored)


def _reward_function(config: Config) -> RewardFunction:
    custom = config.reward.custom_reward_function
    if not custom.path:
        return RewardFunction("pkg://hybrid3d.rewards", "compute_score", "naive", {})
    manager = config.reward.reward_manager.name
    return RewardFunction(custom.path, custom.name, manager, custom.reward_kwargs)


def _worker_count(config: Config, batch_form: bool, ranks_per_node: int) -> int:
    if not config.needs_rule_reward:
        return 0
    if batch_form:
        return 1
    cores = len(os.sched_getaffinity(0)) // ranks_per_node
    return config.reward.num_workers or min(max(cores, 2), 8)


def _filled_in(earlier: Scored | None, latest: Scored) -> Scored:
    """Add a batch function's latest scores for the responses that still lack one."""
    if earlier is None:
        return latest
    return [old or new for old, new in zip(earlier, latest, strict=True)]


def _message(where: str, cause: object) -> str:
    return f"the reward function failed on {where}: {valid_text(str(cause))}"
