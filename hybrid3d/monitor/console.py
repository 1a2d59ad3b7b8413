"""Print log messages on the terminal, above the progress bar."""

import logging
import sys
from contextlib import suppress

from hybrid3d.terminal import printable


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        with suppress(OSError):  # a job's log on a full disk is no reason to stop training
            tqdm.write(printable("notice: " * warning + record.getMessage()), stream)
            stream.flush()


def send_logs_to_console(rank: int) -> None:
    """Print hybrid3d's log on rank 0, and discard it on other ranks, which log the same."""
    logger = logging.getLogger("hybrid3d")
    logger.handlers = [_Console() if rank == 0 else logging.NullHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
