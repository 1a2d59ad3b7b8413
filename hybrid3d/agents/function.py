"""Calls the user's agent function, whether it is async or plain."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any


async def call_function(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Await an async function, or call a plain one in a thread."""
    if inspect.iscoroutinefunction(function):
        result = function(**arguments)
    else:
        result = await _in_a_thread(lambda: function(**arguments))
    return await result if inspect.isawaitable(result) else result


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
