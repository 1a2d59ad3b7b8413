"""Runs the tools of a user's files in other processes, one for each call that is under way."""

import asyncio
import os
import pickle
import signal
import socket
import struct
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from hybrid3d.agents.replies import Reply, warn_once
from hybrid3d.agents.tool_files import SECTION, ToolList
from hybrid3d.agents.tools import AgentData
from hybrid3d.errors import InputError, RunError
from hybrid3d.masking import known_replacements
from hybrid3d.processes import WorkerProcess, stop_supervised

LENGTH = struct.Struct("!i")  # A multiprocessing `Connection` puts this before each message.


class _Process(NamedTuple):
    pid: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.writer.close()


async def _receive(reader: asyncio.StreamReader) -> Any:
    (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    return pickle.loads(await reader.readexactly(size))


def _merged(before: Any, now: Any, returned: Any) -> Any:
    """Apply a call's change of a field to its value `now`, which a parallel call may have changed.

    What either has added to a list or to a dict is kept. Otherwise the last wins.
    """
    if isinstance(now, list) and isinstance(returned, list):
        known = before if isinstance(before, list) else []
        added = now[len(known) :]
        return returned[: len(known)] + added + returned[len(known) :]
    if isinstance(now, dict) and isinstance(returned, dict):
        known_keys = before if isinstance(before, dict) else {}
        return {key: value for key, value in now.items() if key not in known_keys} | returned
    return returned


class ToolPool:
    """Keeps the processes of `tool_worker`, and reuses those whose calls have returned."""

    def __init__(self, settings: Mapping[str, Any], listed: ToolList | None) -> None:
        """Start to load the tools. `settings` has the keys under `multi_turn`."""
        self._control, theirs = socket.socketpair()
        with theirs:
            self._supervisor = WorkerProcess("hybrid3d.agents.tool_worker", theirs.fileno())
        self._setup = Connection(os.dup(self._control.fileno()))
        self._setup.send((settings, listed, known_replacements()))
        self._idle: list[_Process] = []
        self._forking = asyncio.Lock()

    def schemas(self) -> list[dict[str, Any]]:
        """Wait for the tools to load, and return their descriptions."""
        with self._setup:
            try:
                answer = self._setup.recv()
            except (EOFError, OSError):
                answer = f"{SECTION}: importing the tools exits"
        if isinstance(answer, str):
            raise InputError(answer)
        return answer

    async def call(
        self, name: str, arguments: dict[str, Any], data: AgentData, limit: Any
    ) -> Reply:
        """Call a tool once, inside the time limit that `limit()` gives.

        Raises a ConnectionError if its process dies. A call that is cancelled kills its process.
        """
        message = pickle.dumps((name, arguments, data))
        before = deepcopy(data.extra_fields)
        process = await self._free_process()
        try:
            async with limit():
                process.writer.write(LENGTH.pack(len(message)) + message)
                answer = await _receive(process.reader)
            if isinstance(answer, str):
                raise RunError(f"the tool {name} cannot go on: {answer}")
        except BaseException as error:
            process.kill()
            if isinstance(error, asyncio.IncompleteReadError):
                raise ConnectionError from error
            raise
        reply, changed, removed, keeps_state = answer
        self._idle.append(process)
        if keeps_state:
            warn_once(
                f"the tool {name} keeps data in itself after a call, but an episode's next call "
                "may run in another process; keep an episode's state in agent_data.extra_fields"
            )
        for key, value in changed.items():
            data.extra_fields[key] = _merged(before.get(key), data.extra_fields.get(key), value)
        for key in removed:
            data.extra_fields.pop(key, None)
        return reply

    async def _free_process(self) -> _Process:
        async with self._forking:  # One at a time, so that a process freed meanwhile is used.
            while self._idle:
                if not (process := self._idle.pop()).reader.at_eof():
                    return process
                process.writer.close()
            ours, theirs = socket.socketpair()
            try:
                with theirs:
                    socket.send_fds(self._control, [b"."], [theirs.fileno()])
                reader, writer = await asyncio.open_unix_connection(sock=ours)
                return _Process(await _receive(reader), reader, writer)
            except (OSError, asyncio.IncompleteReadError) as error:
                ours.close()
                raise RunError(
                    f"no process could be started for a tool; lower {SECTION}.max_concurrent_calls "
                    "if this node has run out of memory or processes"
                ) from error

    def close(self) -> None:
        """Kill every process of the tools, and whatever they have started."""
        stop_supervised(self._supervisor)
        self._control.close()
