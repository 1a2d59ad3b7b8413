"""Print log messages on the terminal, above the progress bar."""

import logging
import sys

from hybrid3d.terminal import guard_console, printable


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        prefix = "notice: " if warning else ""
        tqdm.write(printable(prefix + record.getMessage()), stream)
        stream.flush()


def send_logs_to_console(rank: int) -> None:
    """Print hybrid3d's log on rank 0, and discard it on other ranks, which log the same.

    From now on, a console that is closed or on a full disk does not stop training.
    """
    guard_console()
    logger = logging.getLogger("hybrid3d")
    logger.handlers = [_Console() if rank == 0 else logging.NullHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
