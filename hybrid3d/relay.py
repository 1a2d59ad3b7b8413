"""Passes on what a child process prints, with secrets masked.

The child writes to a pipe that is always read. So its `print` works even when our own output is a
closed terminal, a broken pipe or a file on a full disk.
"""

import os
import sys
import threading
from contextlib import suppress
from typing import Self, TextIO

from hybrid3d import screen
from hybrid3d.masking import mask

CHUNK_BYTES = 2**16
LONGEST_LINE_BYTES = 2**20
LAST_WORDS_S = 5  # A process that cannot be killed may keep the pipe open.


class Relay:
    """A pipe whose lines a thread copies to our standard output or error.

    Give `pipe` to the child inside a `with` block, which closes our copy of it.
    """

    def __init__(self, to_stderr: bool) -> None:
        stream = sys.__stderr__ if to_stderr else sys.__stdout__
        # In a process that began without the stream, its number may be that of any file.
        self._target = stream.fileno() if stream else None
        self._erase = screen.ERASE if screen.can_draw_on(stream) else ""  # any progress bars
        source, sink = os.pipe()
        self.pipe: TextIO = os.fdopen(sink, "w")
        self._thread = threading.Thread(target=self._copy, args=[source], daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pipe.close()

    def wait(self) -> None:
        """Wait until all that a child has printed before its end has been passed on."""
        self._thread.join(LAST_WORDS_S)

    def _copy(self, source: int) -> None:
        pending = b""
        while chunk := os.read(source, CHUNK_BYTES):
            pending += chunk
            # Only whole lines are masked, since a read may end in the middle of a secret.
            end = 1 + max(pending.rfind(b"\n"), pending.rfind(b"\r"))
            if len(pending) > LONGEST_LINE_BYTES:
                end = len(pending)
            self._write(pending[:end])
            pending = pending[end:]
        self._write(pending)
        os.close(source)

    def _write(self, lines: bytes) -> None:
        if not lines:
            return
        text = self._erase + mask(lines.decode(errors="surrogateescape"))
        rest = text.encode(errors="surrogateescape")
        with suppress(OSError):
            while rest and self._target is not None:
                rest = rest[os.write(self._target, rest) :]
