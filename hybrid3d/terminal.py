"""Prints text safely: no secret or control character gets out, and no failed write is fatal."""

import errno
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from io import TextIOWrapper
from typing import Any, TextIO

from hybrid3d import screen
from hybrid3d.masking import mask

# C0 and C1 controls but tab and newline, changes of writing direction, and what XML cannot hold.
CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Mask known secrets, and replace each control character by its escape sequence."""
    return CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], mask(text))


def print_error(text: str) -> None:
    """Print to stderr. Write errors are ignored, so that they cannot change the exit status."""
    guard_console()
    print(printable(text), file=sys.stderr, flush=True)


class _GuardedStream:
    """Wraps standard output or error. It masks secrets, and drops what cannot be written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._write: Callable[[str], int] = stream.write
        self._write_unhooked = stream.write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def write(self) -> Callable[[str], int]:
        return partial(self._write_masked, self._write)

    @write.setter
    def write(self, hook: Callable[[str], int]) -> None:
        """Put a hook behind the mask. WandB and SwanLab set one to copy the console."""
        self._write = hook

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _write_masked(self, write: Callable[[str], int], text: str) -> int:
        if text and screen.can_draw_on(self._stream):  # Some rank may have drawn its progress.
            self._attempt(partial(self._write_unhooked, screen.ERASE))
        # Libraries write bytes to see whether a stream refuses them.
        self._attempt(partial(write, mask(text) if isinstance(text, str) else text))
        return len(text)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # No reader will ever come back.
                _discard_output(self._stream.fileno())


def _discard_output(descriptor: int) -> None:
    """Point a file descriptor at /dev/null, for this process and for those that it starts."""
    null = os.open(os.devnull, os.O_WRONLY)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)


def guard_console() -> None:
    """Make every `print` in this process safe, also those of users' agents and of libraries."""
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # The process was started with the descriptor closed.
            if not os.path.exists(f"/proc/self/fd/{descriptor}"):
                _discard_output(descriptor)
            stream = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
        if isinstance(stream, TextIOWrapper):  # The locale may lack some of the text's characters.
            with suppress(OSError):  # This flushes and seeks, which fails on a broken pipe.
                stream.reconfigure(errors="backslashreplace")
        if not isinstance(stream, _GuardedStream):
            setattr(sys, name, _GuardedStream(stream))
