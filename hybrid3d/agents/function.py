"""Calls the user's agent function, in this process or in workers."""

import asyncio
import inspect
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from threading import Thread
from typing import Any

from hybrid3d.agents.endpoints.certificates import loading_certificates_once
from hybrid3d.agents.registry import SECTION, load_agent_function
from hybrid3d.errors import Failure
from hybrid3d.workers.calls import Call, CallFailed
from hybrid3d.workers.messages import Service
from hybrid3d.workers.pool import WorkerPool
from hybrid3d.workers.starters import ForkingStarter

NO_LIMIT_S = 1e9  # An episode keeps its own clock, which stops while it waits for the model.


async def call_function(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Await an async function, or call a plain one in a thread."""
    if inspect.iscoroutinefunction(function):
        result = function(**arguments)
    else:
        result = await _in_a_thread(lambda: function(**arguments))
    return await result if inspect.isawaitable(result) else result


class FunctionInWorkers:
    """Stands in for the function, so that its SDK's work does not take the GIL from the engine."""

    def __init__(self, name: str, workers: int) -> None:
        starter = ForkingStarter(
            partial(_FunctionService, name),
            loading=f"importing {SECTION}.function",
            limit_key=f"{SECTION}.function_workers",
        )
        self.pool = WorkerPool(starter, workers, workers, async_calls=sys.maxsize)

    async def call(self, **arguments: Any) -> Any:
        try:
            # A second try would add its turns to those that the episode's key already has.
            return await self.pool.run(Call(arguments, NO_LIMIT_S), may_repeat=False)
        except CallFailed as error:
            raise Failure(str(error)) from error


class _FunctionService(Service):
    def __init__(self, name: str) -> None:
        self._function = load_agent_function(name)
        self._until_exit = ExitStack()
        self._until_exit.enter_context(loading_certificates_once())

    def call(self, payload: dict[str, Any]) -> Any:
        return call_function(self._function, payload)


async def _in_a_thread(function: Callable[[], Any]) -> Any:
    """Call a function in a thread of its own, which does not keep the process from ending."""
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()

    def call() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(
                error if isinstance(error, Exception) else RuntimeError(repr(error))
            )

    Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(result)
