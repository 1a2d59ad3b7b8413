"""Runs the user's agent function in other processes, so that its SDK leaves the engine the GIL."""

import asyncio
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from hybrid3d.agents.endpoints.certificates import loading_certificates_once
from hybrid3d.agents.function import call_function
from hybrid3d.agents.registry import SECTION, load_agent_function
from hybrid3d.config.schema import Agent
from hybrid3d.errors import Failure, RunError, describe_exception
from hybrid3d.rewards.results import to_details
from hybrid3d.workers.calls import Call, CallFailed, WorkerDied
from hybrid3d.workers.messages import Service
from hybrid3d.workers.pool import WorkerPool
from hybrid3d.workers.starters import Starter

NO_LIMIT_S = 1e9  # An episode keeps its own clock, which stops while it waits for the model.


class Raised(NamedTuple):
    """Stands for an exception, whose class only the worker may be able to import."""

    name: str
    message: str
    with_traceback: str


class RaisedInWorker(Failure):
    def __init__(self, raised: Raised) -> None:
        super().__init__(raised.with_traceback)
        self.raised = raised


class _Cancel(NamedTuple):
    api_key: str


class FunctionWorkers:
    """Gives all episodes of a group to the same process."""

    def __init__(self, config: Agent) -> None:
        load = partial(_FunctionService, str(config.function))
        starter = Starter(load, f"importing {SECTION}.function")
        self._pools = [
            WorkerPool(starter, 1, 1, async_calls=sys.maxsize)
            for _ in range(config.function_workers)
        ]
        self._timeout_s = config.timeout

    async def start(self) -> None:
        await asyncio.gather(*(pool.start() for pool in self._pools))

    async def call(self, group: int, **arguments: Any) -> Any:
        """Return the function's result. Cancelling this cancels the function, and waits for it."""
        pool = self._pools[group % len(self._pools)]
        running = asyncio.ensure_future(_run_once(pool, Call(arguments, NO_LIMIT_S)))
        try:
            result = await asyncio.shield(running)
        except asyncio.CancelledError:
            await _run_once(pool, Call(_Cancel(arguments["api_key"]), self._timeout_s))
            raise
        if isinstance(result, Raised):
            raise RaisedInWorker(result)
        return result

    def close(self) -> None:
        """Kill the processes. Any thread may call this."""
        for pool in self._pools:
            pool.close()


async def _run_once(pool: WorkerPool, call: Call) -> Any:
    """Losing a process ends the run, lest its blameless episodes be trained as failures."""
    try:
        # A second try would add its turns to those that the episode's key already has.
        return await pool.run(call, may_repeat=False)
    except (WorkerDied, TimeoutError) as error:
        raise RunError(f"a worker of {SECTION}.function has died or is blocked") from error
    except CallFailed as error:
        raise Failure(str(error)) from error


class _FunctionService(Service):
    def __init__(self, name: str) -> None:
        self._function = load_agent_function(name)
        self._tasks: dict[str, asyncio.Task[Any]] = {}  # by the episodes' keys
        self._until_the_process_ends = ExitStack()
        self._until_the_process_ends.enter_context(loading_certificates_once())

    def call(self, payload: dict[str, Any] | _Cancel) -> Any:
        if isinstance(payload, _Cancel):
            return self._cancel(payload.api_key)
        return self._play(payload)

    async def _play(self, arguments: dict[str, Any]) -> Any:
        task = asyncio.current_task()
        assert task
        self._tasks[arguments["api_key"]] = task
        try:
            score = await call_function(self._function, arguments)
            return None if score is None else to_details(score)
        except BaseException as error:  # Even `sys.exit` must end only this episode.
            return Raised(type(error).__name__, str(error), describe_exception(error))
        finally:
            del self._tasks[arguments["api_key"]]

    async def _cancel(self, api_key: str) -> None:
        if task := self._tasks.get(api_key):
            task.cancel()
            await asyncio.wait([task])
