"""Print text safely: control characters from users or models must not reach the terminal."""

import re
import sys
from contextlib import suppress

# C0 and C1 controls but tab and newline, changes of writing direction, and what XML cannot hold.
CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Replace each control character by its escape sequence."""
    return CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)


def print_error(text: str) -> None:
    """Print to stderr. Write errors are ignored, so that they cannot change the exit status."""
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)
