"""A signal, or a file in the output folder, asks a run to save and stop after its step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hybrid3d.processes import STOP_SIGNALS

STOP_FILE = "STOP"


class AskedToStop(Exception):
    """All ranks raise this together to leave the training loop, at a point where they can save."""

    def __init__(self, exit_status: int) -> None:
        super().__init__(exit_status)
        self.exit_status = exit_status


class StopRequest:
    heard = 0  # This is the number of the last stop signal that the process received.

    def __init__(self, folder: Path) -> None:
        self.file = folder / STOP_FILE

    def exit_status(self) -> int | None:
        """Return the status to exit with if this rank has been asked to stop, or else None."""
        return 128 + self.heard if self.heard else 0 if self.file.exists() else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            StopRequest.heard = number

        in_main_thread = threading.current_thread() is threading.main_thread()
        wanted = [
            n for n in STOP_SIGNALS if in_main_thread and signal.getsignal(n) != signal.SIG_IGN
        ]
        before = {number: signal.signal(number, note) for number in wanted}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
