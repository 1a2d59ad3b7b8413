"""A process that calls the reward function, in its main thread, as a plain script would.

Signals, subprocesses, multiprocessing and asyncio therefore all work, and a call that never
returns can be killed. The pool sends one call at a time. It sends the next when this process has
answered that call, or has said that the call is awaiting something.
"""

import asyncio
import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from hybrid3d.errors import InputError, describe_exception
from hybrid3d.imports import binding_problem, load_function, pin_code
from hybrid3d.masking import add_replacements
from hybrid3d.pinning import CodeChanged, Snapshot
from hybrid3d.processes import outlast_sigterm, supervise
from hybrid3d.rewards.results import (
    Details,
    IncompleteBatch,
    to_batch_details,
    to_details,
    valid_text,
)

DONE = "done"
FAILED = "failed"
ABORTED = "aborted"  # No retry can help, and the run must end.
TIMED_OUT = "timed out"
AWAITING = "awaiting"
KEYWORDS = ["data_source", "solution_str", "ground_truth", "extra_info"]


class Setup(NamedTuple):
    """The first message to a worker: which reward function to load, and how to call it."""

    path: str
    name: str
    manager: str
    reward_kwargs: dict[str, Any]
    code: Snapshot | None = None  # The run's first workers have none, and read the files.
    secrets: Mapping[str, str] = {}


class Fault(NamedTuple):
    """The answer to a call that has failed."""

    cause: str
    scored: list[Details | None] | None = None  # what a batch function did return


class Request(NamedTuple):
    number: int
    values: tuple[Any, ...]  # in the order of KEYWORDS
    responses: int
    seconds: float


def _names_another_order(function: Callable[..., Any]) -> bool:
    """Return whether the function has a parameter from KEYWORDS at a different position.

    Calling such a function with positional arguments would mix up its inputs.
    """
    with suppress(ValueError):
        names = inspect.signature(function).parameters
        return any(name in KEYWORDS and KEYWORDS.index(name) != i for i, name in enumerate(names))
    return False


def _load(setup: Setup) -> Callable[[tuple[Any, ...]], Any]:
    """Import the reward function, and return a function that calls it with a request's values."""
    function = load_function(setup.path, setup.name, "custom_reward_function.path")
    keywords = [f"{keyword}s" for keyword in KEYWORDS] if setup.manager == "batch" else KEYWORDS

    def by_keyword(values: tuple[Any, ...]) -> Any:
        return function(**dict(zip(keywords, values, strict=True)) | setup.reward_kwargs)

    def by_position(values: tuple[Any, ...]) -> Any:
        return function(*map(setup.reward_kwargs.get, keywords, values), **others)

    others = {key: value for key, value in setup.reward_kwargs.items() if key not in keywords}
    names = [*keywords, *others]
    problem = binding_problem(function, **dict.fromkeys(names))
    takes_positions = setup.manager == "prime" and not binding_problem(
        function, *keywords, **others
    )
    if takes_positions and (problem or not _names_another_order(function)):
        return by_position
    if problem:
        how = "by position or with" if setup.manager == "prime" else "with"
        raise InputError(
            f"custom_reward_function.name: {setup.name}: {problem}; "
            f"it is called {how} the keywords {', '.join(names)}"
        )
    return by_keyword


def _failure(error: BaseException) -> tuple[str, Any]:
    """Return the status and the answer of a call that has raised."""
    if isinstance(error, CodeChanged):
        return ABORTED, valid_text(str(error))
    if isinstance(error, IncompleteBatch):
        return FAILED, Fault(valid_text(str(error)), error.scored)
    return FAILED, Fault(valid_text(describe_exception(error)))


def _run_until_readable(loop: asyncio.AbstractEventLoop, connection: Connection) -> None:
    loop.add_reader(connection.fileno(), loop.stop)
    loop.run_forever()
    while not connection.poll():  # the user's code has stopped the loop
        loop.run_forever()
    loop.remove_reader(connection.fileno())


def serve(connection: Connection) -> None:
    """Load the reward function, then answer requests until the connection closes."""
    setup: Setup = connection.recv()
    add_replacements(setup.secrets)
    pins = pin_code(setup.code)
    # One loop serves all calls, since users keep clients that are bound to it.
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    tasks: set[asyncio.Task[None]] = set()
    try:
        call = _load(setup)
    except (InputError, CodeChanged) as error:
        return connection.send((FAILED, valid_text(str(error))))
    connection.send((DONE, pins.snapshot()))

    def outcome(request: Request, result: Any) -> tuple[str, Any]:
        if setup.manager == "batch":
            return DONE, to_batch_details(result, request.responses)
        return DONE, to_details(result, first_item=setup.manager == "prime")

    async def finish(request: Request, result: Any) -> None:
        try:
            async with asyncio.timeout(request.seconds) as limit:
                while inspect.isawaitable(result):
                    result = await result
            reply = outcome(request, result)
        except (Exception, asyncio.CancelledError, CodeChanged) as error:
            reply = _failure(error)
        connection.send((request.number, *((TIMED_OUT, None) if limit.expired() else reply)))

    def report_if_awaiting(request: Request, task: "asyncio.Task[None]") -> None:
        if not task.done():
            connection.send((request.number, AWAITING, None))

    while True:
        if tasks:
            _run_until_readable(loop, connection)
        request: Request = connection.recv()
        try:  # outside the loop, so that a plain function may run a loop of its own
            result = call(request.values)
            reply = None if inspect.isawaitable(result) else outcome(request, result)
        except (Exception, CodeChanged) as error:
            reply = _failure(error)
        if reply:
            connection.send((request.number, *reply))
            continue
        if asyncio.isfuture(result) and not tasks:
            loop = result.get_loop()
        elif loop.is_closed():
            loop = asyncio.new_event_loop()
        tasks.add(task := loop.create_task(finish(request, result)))
        task.add_done_callback(tasks.discard)
        loop.call_soon(report_if_awaiting, request, task)  # after the task's first step


def main(descriptor: int, parent: int) -> None:
    """Run a reward worker for the process `parent`, connected to it by the file `descriptor`."""
    supervise(parent, descriptor)
    outlast_sigterm()
    os.set_inheritable(descriptor, False)
    with suppress(EOFError, ConnectionError):  # the run has ended
        serve(Connection(descriptor))
