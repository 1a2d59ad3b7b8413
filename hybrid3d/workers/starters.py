"""A pool gets its processes in one of two ways: each loads the code, or all are forked from one."""

import asyncio
import math
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from hybrid3d.errors import InputError, RunError
from hybrid3d.masking import known_replacements
from hybrid3d.pinning import Snapshot
from hybrid3d.processes import WorkerProcess, stop_supervised
from hybrid3d.workers.calls import ENDED
from hybrid3d.workers.handle import Kill
from hybrid3d.workers.messages import Loaded, Service, Setup, encode, receive_only_message

IMPORT_TIMEOUT_S = 1800.0  # enough to load a judge model


class Started(NamedTuple):
    """A process is ready for calls on this connection."""

    connection: socket.socket
    kill: Kill


class Starter:
    """This starts each worker as a new interpreter, which loads the user's code for itself.

    The code may therefore start threads or open a GPU while it is imported. Every worker gets the
    text of the user's modules as the first one has read it.
    """

    def __init__(self, load: Callable[[], Service], loading: str) -> None:
        """`load` is pickled, and called in the process. Errors name that step as `loading`."""
        self.description: Any = None  # from `Service.describe`, once a process has loaded
        self._load = load
        self._loading = loading
        self._grace_s = 0
        self._code: Snapshot | None = None
        self._processes: list[WorkerProcess] = []
        self._is_closed = False
        self._lock = threading.Lock()  # so that no process starts unseen during `close`

    async def prepare(self) -> None:
        """Do what must come before the first `start`."""

    async def start(self) -> Started:
        """Start a worker, or raise an InputError if the code cannot be loaded."""
        return await self._start_interpreter(forks=False)

    def close(self) -> None:
        """Kill all processes, and whatever they have started. Any thread may call this."""
        with self._lock:
            self._is_closed = True
        stop_supervised(*self._processes)

    async def _start_interpreter(self, forks: bool) -> Started:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                process = self._spawn(theirs.fileno())
            loop = asyncio.get_running_loop()
            kill = partial(loop.run_in_executor, None, stop_supervised, process)
            try:
                loaded = await self._set_up(ours, forks)
                self._compare_code(loaded.code)
            except InputError:
                await kill()
                raise
        except BaseException:
            ours.close()
            raise
        self.description = loaded.description
        return Started(ours, kill)

    def _spawn(self, descriptor: int) -> WorkerProcess:
        with self._lock:
            if self._is_closed:
                raise InputError(ENDED)
            process = WorkerProcess("hybrid3d.workers.main", descriptor, self._grace_s)
            living = [each for each in self._processes if each.returncode is None]
            self._processes = [*living, process]
        return process

    async def _set_up(self, connection: socket.socket, forks: bool) -> Loaded:
        setup = Setup(self._load, self._code, known_replacements(), forks)
        connection.setblocking(False)
        try:
            async with asyncio.timeout(IMPORT_TIMEOUT_S):
                await asyncio.get_running_loop().sock_sendall(connection, encode(setup))
                answer = await receive_only_message(connection)
        except TimeoutError:
            raise InputError(f"{self._loading} took over {IMPORT_TIMEOUT_S:g} s") from None
        except (EOFError, OSError):
            raise InputError(f"{self._loading} exits") from None
        if isinstance(answer, str):
            raise InputError(answer)
        return answer

    def _compare_code(self, loaded: Snapshot) -> None:
        """Keep the first worker's code, and refuse other code in one that started beside it."""
        if self._code is None:
            self._code = loaded
        for path, source in self._code.sources.items():
            if loaded.sources.get(path, source) != source:
                raise InputError(f"{path} was changed while the workers were starting")


class ForkingStarter(Starter):
    """This loads the user's code in one process, and forks each worker from that one.

    A worker then starts in milliseconds and shares most of its memory, so there can be hundreds.
    """

    def __init__(
        self, load: Callable[[], Service], loading: str, limit_key: str, grace_s: float = 0
    ) -> None:
        """`limit_key` is the key that a user should lower if the node runs out of processes.

        If this process dies, the workers have `grace_s` seconds for `Service.shut_down`.
        """
        super().__init__(load, loading)
        self._grace_s = math.ceil(grace_s)
        self._limit_key = limit_key
        self._control: socket.socket | None = None

    async def prepare(self) -> None:
        loader = await self._start_interpreter(forks=True)
        self._control = loader.connection

    async def start(self) -> Started:
        assert self._control is not None, "`prepare` comes first"
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        try:
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            pid = await receive_only_message(ours)
        except (EOFError, OSError) as error:
            ours.close()
            raise RunError(
                f"no process could be started; lower {self._limit_key} "
                "if this node has run out of memory or processes"
            ) from error
        return Started(ours, partial(_kill_group, pid))

    def close(self) -> None:
        super().close()
        if self._control:
            self._control.close()


def _kill_group(pid: int) -> "asyncio.Future[None]":
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    killed = asyncio.get_running_loop().create_future()
    killed.set_result(None)
    return killed
