"""Draws a few lines below a terminal's cursor, where any process can erase them before it prints.

The ranks and the launcher share one terminal, and no lock. So the cursor stays where the next
ordinary output belongs, and that output begins with `ERASE`. No mode of the terminal is changed and
the cursor is never hidden, so even a process that is killed leaves a working terminal.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

ERASE = "\x1b[J"  # from the cursor to the end of the screen
DOWN = "\x1bD"  # It keeps the column, and scrolls at the bottom of the screen.
SAVE_CURSOR = "\x1b7"
RESTORE_CURSOR = "\x1b8"
USUAL_SIZE = os.terminal_size((80, 24))


def can_draw_on(stream: TextIO | None) -> bool:
    """Tell whether a stream is an open terminal that can move its cursor."""
    if stream is None or os.environ.get("TERM", "") in ("", "dumb", "unknown"):
        return False
    try:
        return stream.isatty()
    except (OSError, ValueError, AttributeError):  # It is closed, or it is a user's own object.
        return False


def size() -> os.terminal_size:
    """Return the size of standard error's terminal, or a usual one if it reports none."""
    with suppress(OSError, ValueError):
        found = os.get_terminal_size(sys.stderr.fileno())
        if found.columns and found.lines:
            return found
    return USUAL_SIZE


def draw(lines: Sequence[str]) -> None:
    """Replace what is below the cursor's line. Each of `lines` must fit the terminal's width."""
    lines = lines[: size().lines - 1]
    if not lines:
        erase()
        return
    make_room = DOWN * len(lines) + f"\x1b[{len(lines)}A"
    text = "".join(f"\r{DOWN}{line}" for line in lines)
    _write(ERASE + make_room + SAVE_CURSOR + text + RESTORE_CURSOR)


def erase() -> None:
    """Erase what this process or another has drawn."""
    _write(ERASE)


def _write(text: str) -> None:
    """Write in one system call, which also passes by the loggers that copy the console."""
    if can_draw_on(sys.stderr):
        with suppress(OSError, ValueError):
            os.write(sys.stderr.fileno(), text.encode(sys.stderr.encoding, "replace"))
