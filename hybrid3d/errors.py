"""The failures that end a run with a message, and no traceback."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Bad config, data or model files. The message names the key, file or row."""

    exit_status = 2


class RunError(Exception):
    """A failure while running whose cause the message explains in full."""

    exit_status = 1


@contextmanager
def exit_on_error(patience_s: float = 0) -> Iterator[None]:
    """Turn these errors into a message and an exit status.

    Most are raised on all ranks at once. Ranks other than the first wait for `patience_s`, in which
    the launcher ends them, so the user reads the message once.
    """
    try:
        yield
    except (InputError, RunError) as error:
        time.sleep(patience_s)
        print(f"hybrid3d: error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(error.exit_status) from None
