"""The pool hands calls to worker processes, and replaces the processes that it loses."""

import asyncio
import heapq
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from hybrid3d.errors import InputError, RunError
from hybrid3d.workers.calls import DIED, ENDED, Call, Disturbed, WorkerDied, back_off_s
from hybrid3d.workers.handle import Worker
from hybrid3d.workers.starters import Starter


class _Pin(Call):
    """This waits in the queue as a call does, and its result is a worker of its own."""

    def __init__(self) -> None:
        super().__init__(None, 0)
        self.runs_alone = True


class PinnedWorker:
    """All calls through this object run in one process, one after another."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._last: asyncio.Future[Any] | None = None

    @property
    def is_alive(self) -> bool:
        return not self._worker.is_gone

    @property
    def is_busy(self) -> bool:
        return bool(self._worker.running)

    def retire(self) -> None:
        """Have the process killed with its children when it is given back, and not used again."""
        self._worker.is_retiring = True

    async def run(self, call: Call) -> Any:
        """Make a call as `WorkerPool.run` does, but spare the process where that is possible.

        The process outlives a call that raises, an async call that times out, and a cancelled
        caller, whose call runs to its end. A later call can therefore still clean up. A call that
        blocks past its limit is killed with the process, and all later ones raise WorkerDied.
        """
        while self._last and not self._last.done():
            await asyncio.wait([self._last])
        call.result = asyncio.get_running_loop().create_future()
        self._last = call.result
        self._worker.send(call)
        return await asyncio.shield(call.result)


class WorkerPool:
    """This runs calls in other processes, under a time limit, from one event loop.

    It keeps `min_workers` processes, and adds more while calls wait, up to `max_workers`. A process
    that fails to start in place of a lost one is tried `start_retries` more times. Each process
    awaits at most `async_calls` calls at once.
    """

    def __init__(
        self,
        starter: Starter,
        min_workers: int,
        max_workers: int,
        start_retries: int = 0,
        async_calls: int = 64,
    ) -> None:
        self._starter = starter
        self._min_workers = min_workers
        self._max_workers = max_workers
        self._start_retries = start_retries
        self._async_calls = async_calls
        self._loop: asyncio.AbstractEventLoop | None = None
        self._workers: list[Worker] = []
        self._starting: set[asyncio.Task[None]] = set()
        self._waiting: list[tuple[int, Call]] = []  # a heap, by the call's number
        self._died_unused = 0  # the workers in a row that have died before their first call
        self._failure: Exception | None = None  # why the pool takes no more calls
        self._has_failed = asyncio.Event()
        self._is_closed = False

    async def start(self) -> Any:
        """Load the code, and return the service's description of it, or raise an InputError."""
        self._loop = asyncio.get_running_loop()
        await self._starter.prepare()
        first = [self._add_worker(retries=0) for _ in range(self._min_workers)]
        for started in asyncio.as_completed(first):
            await started
            if self._failure:
                raise self._failure
        return self._starter.description

    async def run(self, call: Call, may_repeat: bool = True) -> Any:
        """Make one attempt at a call, and return its answer. Cancelling this kills the call.

        It raises a TimeoutError, a CallFailed (a WorkerDied if the process has ended), or a
        RunError if no later call could succeed either. If its process was lost while it ran
        several calls, one that `may_repeat` is made again.
        """
        while True:
            self._enqueue(call)
            try:
                return await call.result
            except Disturbed:
                if not may_repeat:
                    raise WorkerDied(DIED) from None
                call.runs_alone = True  # It then shows whether it was the one that did the harm.
            except asyncio.CancelledError:
                self._abandon(call)
                raise

    @asynccontextmanager
    async def pinned(self) -> AsyncIterator[PinnedWorker]:
        """Reserve a process for a series of calls, so that an object can live in it meanwhile."""
        pin = _Pin()
        self._enqueue(pin)
        try:
            yield PinnedWorker(await pin.result)
        finally:
            # A caller that is cancelled while it waits may have just been given a worker.
            pin.result.cancel()
            if not pin.result.cancelled() and not pin.result.exception():
                pin.result.result().unpin()

    async def back_off(self, failures: int) -> None:
        """Wait before a retry, but no longer than the pool takes calls."""
        with suppress(TimeoutError):
            async with asyncio.timeout(back_off_s(failures)):
                await self._has_failed.wait()

    def close(self) -> None:
        """Kill the workers and their subprocesses, and fail all calls. Any thread may call this."""
        self._is_closed = True
        if self._loop:
            with suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(self._disconnect)
        self._starter.close()

    def _disconnect(self) -> None:
        self._fail(RunError(ENDED))
        for worker in self._workers:
            worker.disconnect()

    def _fail(self, error: Exception) -> None:
        """Refuse the calls that wait, and all that come later."""
        if self._failure is None:
            self._failure = error
        self._has_failed.set()
        for _, call in self._waiting:
            call.fail(RunError(str(self._failure)))
        self._waiting.clear()

    def _enqueue(self, call: Call) -> None:
        if self._failure:
            raise RunError(str(self._failure))
        call.result = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (call.number, call))
        self._dispatch()

    def _abandon(self, call: Call) -> None:
        for worker in self._workers:
            if call.number in worker.running:
                worker.abandon(call)
                return

    def _dispatch(self) -> None:
        """Start the oldest calls that there is room for, and any workers that are missing."""
        while self._waiting:
            _, call = self._waiting[0]
            if not call.result.cancelled() and not self._try_to_start(call):
                break
            heapq.heappop(self._waiting)
        if self._failure is None and not self._is_closed:
            self._add_missing_workers()

    def _try_to_start(self, call: Call) -> bool:
        free = [worker for worker in self._workers if worker.has_room(call.runs_alone)]
        if not free:
            return False
        worker = min(free, key=lambda each: len(each.running))
        if isinstance(call, _Pin):
            worker.is_pinned = True
            call.succeed(worker)
        else:
            worker.send(call)
        return True

    def _add_missing_workers(self) -> None:
        staying = [each for each in self._workers if each.is_pinned or not each.is_retiring]
        count = len(staying) + len(self._starting)
        for _ in range(self._min_workers - count):
            self._add_worker(self._start_retries)
        # Further ones start one at a time, so that a process that is freed meanwhile is used.
        if self._waiting and not self._starting and count < self._max_workers:
            self._add_worker(self._start_retries)

    def _add_worker(self, retries: int) -> "asyncio.Task[None]":
        task = asyncio.create_task(self._start_worker(retries))
        self._starting.add(task)
        task.add_done_callback(self._after_start)
        return task

    async def _start_worker(self, retries: int) -> None:
        """Add a worker. Importing a reward may need its judge, so this too can be retried."""
        for failures in range(1, retries + 2):
            try:
                await self._connect_to_new_process()
                return
            except Exception as error:
                if failures > retries or not isinstance(error, InputError):
                    self._fail(error)
                    return
            await self.back_off(failures)

    async def _connect_to_new_process(self) -> None:
        started = await self._starter.start()
        worker = Worker(started.kill, self._on_change, self._async_calls)
        loop = asyncio.get_running_loop()
        await loop.create_unix_connection(lambda: worker, sock=started.connection)
        if self._is_closed:
            worker.disconnect()
        else:
            self._workers.append(worker)
            if worker.is_gone:
                self._on_change(worker)

    def _after_start(self, task: "asyncio.Task[None]") -> None:
        self._starting.discard(task)
        if not task.cancelled():  # Otherwise the event loop is ending.
            self._dispatch()

    def _on_change(self, worker: Worker) -> None:
        if worker.is_gone and worker in self._workers:
            self._workers.remove(worker)
            self._note_loss(worker)
        self._dispatch()

    def _note_loss(self, worker: Worker) -> None:
        """Give up if the workers keep dying by themselves, since they would be replaced forever."""
        if worker.was_called:
            self._died_unused = 0
        elif self._min_workers:
            self._died_unused += 1
            if self._died_unused > self._start_retries * self._min_workers:
                self._fail(RunError(DIED))
