"""The failures that end a run with a message, and no traceback."""

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hybrid3d.masking import mask
from hybrid3d.terminal import print_error


class Failure(Exception):
    """An error whose message is all that the user needs to see."""

    exit_status = 1

    def __init__(self, message: str, on_all_ranks: bool = True) -> None:
        super().__init__(mask(message))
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
    """A fault after which the launcher should restart the ranks, with any recorded fallback."""

    exit_status = 75


def describe_exception(error: BaseException) -> str:
    """Format an exception from user code, with its last 12 traceback frames outside hybrid3d."""
    package, frames = os.path.dirname(__file__) + os.sep, traceback.extract_tb(error.__traceback__)
    lines = traceback.format_list([f for f in frames if not f.filename.startswith(package)][-12:])
    return mask("".join([*traceback.format_exception_only(error), *lines]).rstrip())


@contextmanager
def exit_on_error(patience_s: float = 0) -> Iterator[None]:
    """Catch a `Failure`, print its message without a traceback, and exit with its status.

    Most failures are raised on all ranks at once. Such a failure is printed only after `patience_s`
    seconds. Ranks other than 0 pass a positive value, so that the launcher ends them during the
    wait and the user sees the message once.
    """
    try:
        yield
    except Failure as error:
        time.sleep(patience_s * error.on_all_ranks)
        print_error(f"hybrid3d: error: {error}")
        raise SystemExit(error.exit_status) from None
