"""A rank and its workers exchange these messages, as pickles with their length in front."""

import asyncio
import pickle
import signal
import socket
import struct
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from hybrid3d.pinning import Snapshot

# The workers read and write with a multiprocessing `Connection`, whose framing this is.
LENGTH = struct.Struct("!i")
LONG_LENGTH = struct.Struct("!iQ")  # for 2 GiB and more; its first number is -1

# A service that handles this signal ends its call under way. It kills any other worker.
INTERRUPT = signal.SIGRTMIN


class Service:
    """A worker loads one of these, and hands it the payload of each call."""

    has_background_work = False  # If true, the event loop also runs between calls.

    def describe(self) -> Any:
        """Return what the rank needs to know about the code that has been loaded."""
        return None

    def call(self, payload: Any) -> Any:
        """Return a call's result, or an awaitable, during which the worker may take other calls."""
        raise NotImplementedError

    def answer(self, payload: Any, result: Any) -> Any:
        """Turn a call's result into the data that goes back to the rank."""
        return result

    def shut_down(self) -> None:
        """Clean up in a forked worker that ends by itself, as it does when its rank has died."""


class Setup(NamedTuple):
    """This is the first message to a new process."""

    load: Callable[[], Service]
    code: Snapshot | None  # The run's first processes have none, and read the files.
    secrets: Mapping[str, str]
    forks: bool  # The process then takes no calls, and forks the workers that do.


class Loaded(NamedTuple):
    """A process answers its `Setup` with this, or with the text of an error."""

    code: Snapshot
    description: Any


class Request(NamedTuple):
    number: int
    payload: Any
    timeout_s: float


class Status(Enum):
    AWAITING = auto()  # The call goes on, and the worker can take another meanwhile.
    DONE = auto()
    FAILED = auto()
    TIMED_OUT = auto()
    ABORTED = auto()  # No retry can help, and the run must end.


class Report(NamedTuple):
    """A worker says with this how a call stands."""

    number: int
    status: Status
    content: Any = None  # the answer, or the cause of a failure


def encode(message: Any) -> bytes:
    data = pickle.dumps(message)
    if len(data) >= 2**31:
        return LONG_LENGTH.pack(-1, len(data)) + data
    return LENGTH.pack(len(data)) + data


def take_message(received: bytearray) -> Any:
    """Remove the first message from these bytes and return it, or None if it is incomplete."""
    if len(received) < LENGTH.size:
        return None
    (size,) = LENGTH.unpack_from(received)
    end = LENGTH.size + size
    if len(received) < end:
        return None
    data = received[LENGTH.size : end]
    del received[:end]
    return pickle.loads(data)


async def receive_only_message(connection: socket.socket) -> Any:
    """Wait for the one message that a process sends when it starts, or raise an EOFError."""
    loop = asyncio.get_running_loop()
    received = bytearray()
    while (message := take_message(received)) is None:
        chunk = await loop.sock_recv(connection, 2**18)
        if not chunk:
            raise EOFError
        received += chunk
    return message
