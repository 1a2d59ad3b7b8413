"""Lines on the terminal, above the progress bar."""

import logging
import re
import sys

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Prompts and responses must not steer the terminal."""
    return CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        tqdm.write(printable("notice: " * warning + record.getMessage()), stream)
        stream.flush()


def send_logs_to_console(rank: int) -> None:
    """All ranks log the same, so only the first is heard."""
    logger = logging.getLogger("hybrid3d")
    logger.handlers = [_Console() if rank == 0 else logging.NullHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
