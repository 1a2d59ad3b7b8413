"""Reward functions are called in a worker pool, in the background, and retried if they fail."""

import asyncio
import os
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from hybrid3d.config import Config
from hybrid3d.config.schema import BUILT_IN_REWARD
from hybrid3d.errors import InputError, RunError
from hybrid3d.masking import mask_data
from hybrid3d.rewards.functions import (
    Arguments,
    Conventions,
    Needs,
    PartlyScored,
    Response,
    RewardFunction,
)
from hybrid3d.rewards.limit import CallLimit
from hybrid3d.rewards.results import Details, valid_text
from hybrid3d.rewards.service import RewardService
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
    """This runs a `WorkerPool` of the reward functions on an event loop in a thread of its own."""

    def __init__(self, config: Config, ranks_per_node: int, store: Any = None) -> None:
        """The ranks that share the key-value `store` also share `reward.max_concurrent`."""
        self.functions = reward_functions(config)
        self._timeout_s = config.reward.timeout
        self._retries = config.reward.retries
        conventions = Conventions(
            config.reward.reward_manager.name,
            config.data.prompt_key,
            config.trainer.total_training_steps,
        )
        load = partial(RewardService, self.functions, conventions)
        paths = ", ".join(dict.fromkeys(each.path for each in self.functions))
        key = "reward.functions" if config.reward.functions else "custom_reward_function.path"
        self._starter = Starter(load, f"{key}: importing {paths}")
        count = _worker_count(config, ranks_per_node)
        self._workers = WorkerPool(self._starter, count, count, self._retries)
        self._limit = CallLimit(config.reward.max_concurrent, store)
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

    @property
    def needs(self) -> list[Needs]:
        """What each function asks for, once the workers are ready. Without workers it is empty."""
        self.wait_until_ready()
        return self._starter.description or []

    @property
    def needs_rows(self) -> bool:
        return any("row" in each.fields for each in self.needs)

    def check_columns(self, columns: Collection[str]) -> None:
        """Refuse a function that asks for a column that no row of the data has."""
        for function, needs in zip(self.functions, self.needs, strict=False):
            if missing := [name for name in needs.columns if name not in columns]:
                raise InputError(
                    f"{function.key}.name: {function.name} takes {missing[0]!r}, which is neither "
                    f"in its reward_kwargs nor a column; the rows have {', '.join(sorted(columns))}"
                )

    def submit(self, where: str, responses: Sequence[Response], function: int = 0) -> "Future[Any]":
        """Queue a call of a reward function, and return a future of its result.

        `where` names the row in errors. The future gives a dict with a "score" for each response,
        or None after a timeout. It raises a RewardError once `reward.retries` are used up, and a
        plain RunError if the pool cannot go on. The time limit grows with the responses.
        """
        if self._is_closed:
            refused: Future[Any] = Future()
            refused.set_exception(RunError(_message(self.functions[function], where, ENDED)))
            return refused
        scoring = self._score(where, Arguments(function, responses))
        return asyncio.run_coroutine_threadsafe(scoring, self._loop)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Start no call until the block ends, so that its thread does not compete for the GIL."""
        released = threading.Event()
        if not self._is_closed:
            self._loop.call_soon_threadsafe(released.wait)
        try:
            yield
        finally:
            released.set()

    def close(self) -> None:
        """Kill the workers and their subprocesses, and fail the calls that have not finished."""
        if self._is_closed:
            return
        self._is_closed = True
        self._workers.close()
        self._limit.close()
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
        function = self.functions[arguments.function]
        try:
            call = Call(arguments, self._timeout_s * max(len(arguments.responses), 1))
        except CallFailed as error:
            raise RewardError(_message(function, where, error), None) from None
        scored: Scored | None = None  # by a batch function, over all attempts
        failures = 0
        while True:
            try:
                async with self._limit.admitted():
                    answer = await self._workers.run(call)
            except TimeoutError:
                return None
            except RunError as error:
                raise RunError(_message(function, where, error)) from None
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
        raise RewardError(_message(function, where, cause), scored)


def reward_functions(config: Config) -> list[RewardFunction]:
    """Return the job's functions: those that are listed, the custom one, or the built-in one."""
    custom = config.reward.custom_reward_function
    if custom.path:
        return [RewardFunction(custom.path, custom.name, custom.reward_kwargs)]
    # A recorded config may list them in another order, which must not change the sum's rounding.
    listed = [
        RewardFunction(
            each.path, each.name or label, each.reward_kwargs, label, each.weight, each.is_built_in
        )
        for label, each in sorted(config.reward.functions.items())
    ]
    return listed or [RewardFunction(*BUILT_IN_REWARD, is_built_in=True)]


def _worker_count(config: Config, ranks_per_node: int) -> int:
    if not config.needs_rule_reward:
        return 0
    if config.reward.custom_reward_function.path and config.reward.reward_manager.name == "batch":
        return 1
    cores = len(os.sched_getaffinity(0)) // ranks_per_node
    return config.reward.num_workers or min(max(cores, 2), 8)


def _filled_in(earlier: Scored | None, latest: Scored) -> Scored:
    """Add a batch function's latest scores for the responses that still lack one."""
    if earlier is None:
        return latest
    return [old or new for old, new in zip(earlier, latest, strict=True)]


def _message(function: RewardFunction, where: str, cause: object) -> str:
    return f"{function.title} failed on {where}: {valid_text(str(cause))}"
