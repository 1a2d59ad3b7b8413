"""A server that an adapter starts on loopback, and that never outlives the run."""

import asyncio
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hybrid3d.errors import InputError, RunError
from hybrid3d.processes import KILL_TIMEOUT_S, supervised
from hybrid3d.relay import Relay

HOST = "127.0.0.1"
POLL_S = 0.1


class Server:
    """This runs a command, in which `{port}` stands for a free port."""

    def __init__(self, command: Sequence[str], key: str, variables: Mapping[str, str] = {}) -> None:
        """`key` names the command in messages, and `variables` are added to its environment."""
        with socket.create_server((HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"http://{HOST}:{self._port}"
        self._key = key
        words = [word.replace("{port}", str(self._port)) for word in command]
        words[0] = os.path.expanduser(words[0])
        line, environment = supervised(words, {**os.environ, **variables})
        with Relay(to_stderr=True) as self._output:
            self._process = subprocess.Popen(
                line,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output.pipe,
                stderr=self._output.pipe,
                start_new_session=True,
            )

    async def wait_until_it_listens(self, timeout_s: float) -> None:
        """Return once the port is open, or raise an InputError."""
        try:
            async with asyncio.timeout(timeout_s):
                while not await self._is_listening():
                    if self._process.poll() is not None:
                        self._output.wait()
                        raise InputError(f"{self._key}: it has exited; its output is above")
                    await asyncio.sleep(POLL_S)
        except TimeoutError:
            raise InputError(
                f"{self._key}: nothing listens at {self.url} after agent.timeout={timeout_s:g} s"
            ) from None

    async def _is_listening(self) -> bool:
        try:
            _, writer = await asyncio.open_connection(HOST, self._port)
        except OSError:
            return False
        writer.close()
        return True

    def raise_if_dead(self) -> None:
        """End the run if the server has exited, since every later episode would fail."""
        if self._process.poll() is not None:
            raise RunError(f"the server of {self._key} has exited")

    def kill(self) -> None:
        """Kill the command and all that it has started. Any thread may call this."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(KILL_TIMEOUT_S)
        self._output.wait()
