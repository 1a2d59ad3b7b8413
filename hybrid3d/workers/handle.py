"""This is the rank's side of one worker: it sends calls, and ends a process that is too slow."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from hybrid3d.errors import RunError
from hybrid3d.workers.calls import DIED, ENDED, Call, CallFailed, Disturbed, WorkerDied
from hybrid3d.workers.messages import Report, Status, take_message

GRACE_S = 1.0  # for a worker to report an async call's timeout by itself

Kill = Callable[[], "asyncio.Future[None]"]  # The future is done once the process has gone.


class Worker(asyncio.Protocol):
    """One worker process is driven from the event loop through this connection.

    After an async call has timed out or been abandoned, the worker retires: it takes no more calls,
    and is killed once its other calls have ended. Killing it is the only way to end the
    subprocesses and threads that a cancelled call leaves behind.
    """

    def __init__(self, kill: Kill, on_change: Callable[["Worker"], None], async_calls: int) -> None:
        """`on_change` is called whenever the worker may have got room, retired or gone."""
        self.running: dict[int, Call] = {}  # oldest first
        self.was_called = False
        self.is_pinned = False
        self.is_retiring = False
        self.is_gone = False
        self._is_ending = False
        self._async_calls = async_calls
        self._kill = kill
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()

    def has_room(self, alone: bool) -> bool:
        """Tell whether the worker can start a call now, or one that must run `alone`."""
        if self.is_pinned or self.is_retiring or self._is_ending:
            return False
        if not self.running:
            return True
        if alone or len(self.running) >= self._async_calls:
            return False
        newest = next(reversed(self.running.values()))
        return newest.is_awaiting and not newest.runs_alone

    def send(self, call: Call) -> None:
        """Start a call, whose outcome will be set in `call.result`."""
        if self._is_ending:
            call.fail(WorkerDied(DIED))
            return
        call.is_awaiting = False
        call.had_company = bool(self.running)
        for other in self.running.values():
            other.had_company = True
        call.timer = self._loop.call_later(call.timeout_s, self._on_deadline, call)
        self.running[call.number] = call
        self.was_called = True
        self._transport.write(call.message)

    def abandon(self, call: Call) -> None:
        """Stop waiting for a call, and retire so that the call is killed."""
        del self.running[call.number]
        call.timer.cancel()
        call.result.cancel()
        self.is_retiring = True
        self._after_change()

    def unpin(self) -> None:
        """Go back to the pool, unless an abandoned call is still under way."""
        self.is_pinned = False
        for call in list(self.running.values()):
            self.abandon(call)
        self._after_change()

    def disconnect(self) -> None:
        """Fail the calls that are under way, because the pool is killing all its processes."""
        self._is_ending = True
        self._transport.abort()
        for call in self._take_running():
            call.fail(RunError(ENDED))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, _: Exception | None) -> None:
        self._end(WorkerDied(DIED))

    def data_received(self, data: bytes) -> None:
        self._received += data
        while not self._is_ending:
            try:
                report = take_message(self._received)
            except Exception as error:  # It may name a class that only the worker can import.
                self._end(CallFailed(f"its result cannot be read: {error!r}"))
                return
            if report is None:
                return
            self._handle(report)

    def _handle(self, report: Report) -> None:
        call = self.running.get(report.number)
        if call is None:  # It has been abandoned.
            return
        if report.status is Status.AWAITING:
            call.is_awaiting = True
        else:
            del self.running[call.number]
            call.timer.cancel()
            self._finish(call, report.status, report.content)
        self._after_change()

    def _finish(self, call: Call, status: Status, content: Any) -> None:
        if status is Status.DONE:
            call.succeed(content)
        elif status is Status.FAILED:
            call.fail(CallFailed(content))
        elif status is Status.ABORTED:
            call.fail(RunError(content))
        else:
            self.is_retiring = True
            call.fail(TimeoutError())

    def _after_change(self) -> None:
        if self.is_retiring and not self.running and not self.is_pinned:
            self._end(WorkerDied(DIED))
        self._on_change(self)

    def _on_deadline(self, call: Call) -> None:
        if call.is_awaiting:
            call.timer = self._loop.call_later(GRACE_S, self._end, TimeoutError())
        else:
            self._end(TimeoutError())

    def _end(self, cause: Exception) -> None:
        """Kill the process, and only then report it, so that its memory is free for another."""
        if self._is_ending:
            return
        self._is_ending = True
        self._kill().add_done_callback(lambda _: self._after_kill(cause))

    def _after_kill(self, cause: Exception) -> None:
        self._transport.abort()
        for call in self._take_running():
            call.fail(Disturbed() if call.had_company else cause)
        self.is_gone = True
        self._on_change(self)

    def _take_running(self) -> list[Call]:
        calls = list(self.running.values())
        self.running.clear()
        for call in calls:
            call.timer.cancel()
        return calls
