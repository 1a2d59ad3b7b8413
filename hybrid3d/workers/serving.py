"""A worker makes its calls in its main thread, as a plain script would.

Signals, subprocesses, multiprocessing and asyncio therefore all work, and a call that never
returns can be killed. The pool sends one call at a time. It sends the next when this process has
answered that call, or has said that the call is awaiting something.
"""

import asyncio
import inspect
import pickle
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from hybrid3d.errors import describe_exception
from hybrid3d.pinning import CodeChanged
from hybrid3d.workers.messages import Report, Request, Service, Status


class Server:
    """This answers a connection's requests with a service."""

    def __init__(
        self, service: Service, connection: Connection, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._service = service
        self._connection = connection
        self._loop = loop  # All calls share it, since users keep clients that are bound to it.
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self) -> NoReturn:
        """Answer requests, until the end of the connection raises an EOFError."""
        while True:
            if self._tasks or self._service.has_background_work:
                self._run_until_readable()
            self._start(self._connection.recv())

    def _run_until_readable(self) -> None:
        self._loop.add_reader(self._connection.fileno(), self._loop.stop)
        self._loop.run_forever()
        while not self._connection.poll():  # The user's code has stopped the loop.
            self._loop.run_forever()
        self._loop.remove_reader(self._connection.fileno())

    def _start(self, request: Request) -> None:
        try:  # This is outside the loop, so that a plain function may run a loop of its own.
            result = self._service.call(request.payload)
        except (Exception, CodeChanged) as error:
            self._send(_failure(request, error))
            return
        if inspect.isawaitable(result):
            self._start_task(request, result)
        else:
            self._send(self._answer(request, result))

    def _start_task(self, request: Request, awaitable: Any) -> None:
        if asyncio.isfuture(awaitable) and not self._tasks:
            self._loop = awaitable.get_loop()
        elif self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        task = self._loop.create_task(self._finish(request, awaitable))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        self._loop.call_soon(self._report_if_awaiting, request, task)  # after the task's first step

    def _report_if_awaiting(self, request: Request, task: "asyncio.Task[None]") -> None:
        if not task.done():
            self._send(Report(request.number, Status.AWAITING))

    async def _finish(self, request: Request, result: Any) -> None:
        try:
            async with asyncio.timeout(request.timeout_s) as limit:
                while inspect.isawaitable(result):
                    result = await result
            report = self._answer(request, result)
        except (Exception, asyncio.CancelledError, CodeChanged) as error:
            report = _failure(request, error)
        if limit.expired():
            report = Report(request.number, Status.TIMED_OUT)
        self._send(report)

    def _answer(self, request: Request, result: Any) -> Report:
        try:
            answer = self._service.answer(request.payload, result)
        except (Exception, CodeChanged) as error:
            return _failure(request, error)
        return Report(request.number, Status.DONE, answer)

    def _send(self, report: Report) -> None:
        try:
            message = pickle.dumps(report)
        except Exception as error:
            cause = f"its result cannot be sent from its process: {error}"
            message = pickle.dumps(Report(report.number, Status.FAILED, cause))
        self._connection.send_bytes(message)


def _failure(request: Request, error: BaseException) -> Report:
    if isinstance(error, CodeChanged):
        return Report(request.number, Status.ABORTED, str(error))
    return Report(request.number, Status.FAILED, describe_exception(error))
