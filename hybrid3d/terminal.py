"""Writing to the terminal, which users' and models' text must not steer."""

import re
import sys
from contextlib import suppress

# C0 and C1 controls but tab and newline, changes of writing direction, and lone surrogates.
CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Replace each control character by its escape sequence."""
    return CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)


def print_error(text: str) -> None:
    """Print to stderr. A full disk or a closed pipe there must not hide the exit status."""
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)
