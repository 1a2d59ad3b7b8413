"""A process that calls the reward function, in its main thread, as a plain script would.

Signals, subprocesses, multiprocessing and asyncio therefore all work, and a call that never
returns can be killed. The pool sends lists of keyword arguments; each call gets one reply.
"""

import asyncio
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.imports import load_function
from hybrid3d.processes import die_with_parent, outlast_sigterm

Details = dict[str, Any]  # always has a float under "score"
DONE, FAILED, TIMED_OUT = "done", "failed", "timed out"


def _plain(value: Any) -> Any:
    """Data that JSON can hold, and that needs none of the user's classes to be read."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(inner) for inner in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return float(value) if hasattr(value, "__float__") else str(value)


def _details(result: Any) -> Details:
    result = _plain(result)
    details = result if isinstance(result, dict) else {"score": result, "acc": result}
    if not isinstance(details.get("score"), int | float):
        raise TypeError(
            f"it must return a number, or a dict with one under 'score': {result!r:.200}"
        )
    return details | {"score": float(details["score"])}


def _reply(result: Any, arguments: dict[str, Any]) -> Details | list[Details]:
    if "solution_strs" not in arguments:
        return _details(result)
    if len(result) != len(arguments["solution_strs"]):
        raise ValueError(f"it returned {len(result)} scores for {len(arguments['solution_strs'])}")
    return [_details(each) for each in result]


def _signature_problem(function: Callable[..., Any], names: list[str]) -> str | None:
    try:
        inspect.signature(function).bind(**dict.fromkeys(names))
    except TypeError as error:
        return f"{error}; it is called with the keywords {', '.join(names)}"
    except ValueError:  # a compiled function may have no signature
        pass
    return None


def serve(connection: Connection) -> None:
    where, name, keywords, timeout = connection.recv()
    key = "custom_reward_function"
    try:
        function = load_function(where, name, f"{key}.path")
        if problem := _signature_problem(function, keywords):
            raise InputError(f"{key}.name: {name}: {problem}")
    except InputError as error:
        return connection.send((FAILED, str(error)))
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    connection.send((DONE, is_async))

    async def await_one(index: int, arguments: dict[str, Any], pending: Any) -> None:
        try:
            async with asyncio.timeout(timeout) as limit:
                connection.send((index, DONE, _reply(await pending, arguments)))
        except Exception:
            connection.send(
                (index, TIMED_OUT if limit.expired() else FAILED, traceback.format_exc())
            )

    loop = asyncio.new_event_loop()  # one for good, since users keep clients that are bound to it
    while True:
        tasks = []
        for index, arguments in enumerate(connection.recv()):
            try:
                if inspect.isawaitable(result := function(**arguments)):
                    tasks.append(loop.create_task(await_one(index, arguments, result)))
                else:
                    connection.send((index, DONE, _reply(result, arguments)))
            except Exception:
                connection.send((index, FAILED, traceback.format_exc()))
        if tasks:
            loop.run_until_complete(asyncio.wait(tasks))


if __name__ == "__main__":
    die_with_parent()
    outlast_sigterm()
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):  # the run has ended
        sys.exit()
