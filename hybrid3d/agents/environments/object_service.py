"""This is what an environment's worker runs: one object of the user's class, for one episode.

A signal interrupts the method that is under way, so that `close` can run even after a hang.
"""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from signal import signal
from typing import Any, NamedTuple

from hybrid3d.agents.pictures import portable_message, portable_parts
from hybrid3d.agents.replies import Reply, failure
from hybrid3d.agents.tool_files import reply_of, schema_of_function
from hybrid3d.errors import InputError
from hybrid3d.imports import binding_problem, load_class
from hybrid3d.rewards.results import to_details
from hybrid3d.vision.decoding import picture_of
from hybrid3d.vision.nested import with_images_as
from hybrid3d.workers.messages import INTERRUPT, Service

PROCESS_ID, CREATE = "<process id>", "__init__"  # These are requests, but no methods to look up.
RESET, GET_REWARD, CLOSE = "reset", "get_reward", "close"


class Description(NamedTuple):
    schemas: list[dict[str, Any]]
    has_reward: bool
    needed_columns: list[str]  # the parameters of `reset` that have no default


class MethodCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Interrupted(BaseException):
    """The episode is over. This is no `Exception`, so that a retry loop does not swallow it."""


class ObjectService(Service):
    """This makes the object, and calls its methods one at a time."""

    def __init__(self, name: str, kwargs: dict[str, Any], type_key: str, kwargs_key: str) -> None:
        self._class: Any = load_class(name, Path.cwd(), type_key)
        self._kwargs = kwargs
        self._key = type_key
        if not (inspect.isclass(self._class) and callable(getattr(self._class, RESET, None))):
            raise InputError(f"{type_key}: {name} must be a class with a reset method")
        if problem := binding_problem(self._class, **kwargs):
            raise InputError(f"{kwargs_key} does not fit the constructor of {name}: {problem}")
        self._object: Any = None
        self._task: asyncio.Task[Any] | None = None  # of the last async method
        self._is_blocking = False  # A plain method is under way.
        self._is_interrupted = False
        self._is_closing = False

    def describe(self) -> Description:
        schemas = []
        for name, method in inspect.getmembers(self._class, inspect.isfunction):
            if name.startswith("_") or name in (RESET, GET_REWARD, CLOSE):
                continue
            where = (
                f"{self._key}: the method {name} is a tool, unless its name begins with _ or is "
                f"{RESET}, {GET_REWARD} or {CLOSE}"
            )
            schemas.append(schema_of_function(name, method, where))
        parameters = list(_named_parameters(self._class.reset).values())[1:]  # without `self`
        needed = [each.name for each in parameters if each.default is each.empty]
        return Description(schemas, hasattr(self._class, GET_REWARD), needed)

    def call(self, payload: MethodCall) -> Any:
        name, arguments = payload
        if name == PROCESS_ID:
            signal(INTERRUPT, self._interrupt)
            return os.getpid()
        if name == CREATE:
            return self._invoke(self._create)
        if name == CLOSE:
            return self._close()
        method = getattr(self._object, name)
        if name in (RESET, GET_REWARD):
            accepted = with_images_as(picture_of, _accepted(method, arguments))
            return self._invoke(partial(method, **accepted))
        return self._invoke(partial(method, **arguments), tool=name)

    def answer(self, payload: MethodCall, result: Any) -> Any:
        if payload.name == PROCESS_ID or isinstance(result, Reply):
            return result
        if payload.name in (CREATE, CLOSE):
            return None
        if payload.name == RESET:
            return _opening(result)
        if payload.name == GET_REWARD:
            return None if result is None else to_details(result)
        return reply_of(result)

    def shut_down(self) -> None:
        """Close the object, since the rank has died, or the user's code is ending the process."""
        with open(os.devnull, "w") as nowhere:  # The rank has read our output.
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)
        if self._task and not self._task.done():
            self._task.get_loop().run_until_complete(asyncio.wait([self._task]))
        if inspect.isawaitable(closing := self._close()):
            asyncio.get_event_loop().run_until_complete(closing)

    def _create(self) -> None:
        self._object = self._class(**self._kwargs)

    def _close(self) -> Any:
        was_closing = self._is_closing
        self._is_closing = True
        if was_closing or not hasattr(self._object, CLOSE):
            return None
        return self._invoke(self._object.close)

    def _invoke(self, method: Callable[[], Any], tool: str | None = None) -> Any:
        """Return a method's result, or an awaitable for it. What a `tool` raises is its reply."""
        try:
            try:
                self._is_blocking = True
                self._raise_if_interrupted()
                result = method()
            finally:
                self._is_blocking = False
        except (Exception, Interrupted, SystemExit) as error:
            return _reply_or_raise(error, tool)
        if not inspect.isawaitable(result):
            return result
        self.has_background_work = True
        return self._finish(result, tool)

    async def _finish(self, result: Awaitable[Any], tool: str | None) -> Any:
        try:
            try:
                self._task = asyncio.current_task()
                self._raise_if_interrupted()
                return await result
            finally:
                self._task = None
        except (Exception, Interrupted, SystemExit) as error:
            return _reply_or_raise(error, tool)

    def _raise_if_interrupted(self) -> None:
        if self._is_interrupted and not self._is_closing:
            raise Interrupted

    def _interrupt(self, *_: object) -> None:
        """End the method that is under way or about to begin, unless that is `close`."""
        if self._is_closing:
            return
        self._is_interrupted = True
        if self._is_blocking:
            raise Interrupted
        if task := self._task:
            if asyncio.current_task(task.get_loop()) is task:  # It blocks, although it is async.
                raise Interrupted
            task.get_loop().call_soon_threadsafe(task.cancel)


def _opening(result: Any) -> Any:
    if result is None or isinstance(result, str):
        return result
    if parts := portable_parts(result):
        return parts
    if not isinstance(result, list):
        raise TypeError(f"it must return text, images, messages or None, and not {result!r:.200}")
    return list(map(portable_message, result))


def _reply_or_raise(error: BaseException, tool: str | None) -> Reply:
    if not isinstance(error, Exception):
        raise RuntimeError(f"it was ended by {error!r}") from error
    if tool is None:
        raise error
    return failure(tool, "tool_errors", error)


def _named_parameters(method: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {
        name: each
        for name, each in inspect.signature(method).parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def _accepted(method: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that a method has parameters for, which is all if it takes `**`."""
    parameters = inspect.signature(method).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return offered
    return {name: value for name, value in offered.items() if name in parameters}
