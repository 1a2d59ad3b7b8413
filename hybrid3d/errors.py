"""The failures that end a run with a message, and no traceback."""

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hybrid3d.terminal import print_error


class Failure(Exception):
    """An error whose message is all that the user needs to see."""

    exit_status = 1

    def __init__(self, message: str, on_all_ranks: bool = True) -> None:
        super().__init__(message)
        self.on_all_ranks = on_all_ranks


class InputError(Failure):
    """The config, the data or a model's files are bad. The message names the key, file or row."""

    exit_status = 2


class RunError(Failure):
    """A failure while running whose cause the message explains in full."""


class StepError(RunError):
    """A failure that all ranks raise between updates, so that the finished steps can be saved."""


class Disagreement(RunError):
    """vLLM and the trainer give different log-probs for the same tokens."""


class Restart(RunError):
    """A fallback has been recorded, which takes effect when the ranks are started again."""

    exit_status = 75


def describe_exception(error: BaseException) -> str:
    """Name an exception in a user's code, and the last lines outside hybrid3d that led to it."""
    package, frames = os.path.dirname(__file__) + os.sep, traceback.extract_tb(error.__traceback__)
    lines = traceback.format_list([f for f in frames if not f.filename.startswith(package)][-12:])
    return "".join([*traceback.format_exception_only(error), *lines]).rstrip()


@contextmanager
def exit_on_error(patience_s: float = 0) -> Iterator[None]:
    """Turn these errors into a message and an exit status.

    Most are raised on all ranks at once. Ranks other than the first wait for `patience_s`, in which
    the launcher ends them, so the user reads the message once.
    """
    try:
        yield
    except Failure as error:
        time.sleep(patience_s * error.on_all_ranks)
        print_error(f"hybrid3d: error: {error}")
        raise SystemExit(error.exit_status) from None
