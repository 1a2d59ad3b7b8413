"""Keep a run from pruning a checkpoint while another process reads it.

A reader holds a shared lock on checkpoint.json, and pruning needs an exclusive one.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hybrid3d.errors import InputError
from hybrid3d.runs.folder import PRUNED, SUMMARY, checkpoints, step_of


@contextmanager
def reading(checkpoint: Path) -> Iterator[None]:
    """Protect a checkpoint from pruning inside this context.

    Some file systems have no locks. If the checkpoint disappears there, the error says so.
    """
    with ExitStack() as files:
        with suppress(OSError):
            fcntl.flock(files.enter_context((checkpoint / SUMMARY).open("rb")), fcntl.LOCK_SH)
        if _is_gone(checkpoint):
            raise _gone(checkpoint)
        try:
            yield
        except Exception as error:
            if _is_gone(checkpoint):
                raise _gone(checkpoint) from error
            raise


@contextmanager
def reading_one_of(folder: Path, choose: Callable[[Path], Path]) -> Iterator[Path]:
    """Yield the checkpoint that `choose` finds in `folder`, and protect it from pruning.

    If the run prunes it before it is protected, the choice is made again.
    """
    with ExitStack() as protection:
        while True:
            checkpoint = choose(folder)
            try:
                protection.enter_context(reading(checkpoint))
                break
            except InputError:
                if choose(folder) == checkpoint:
                    raise
        yield checkpoint


@contextmanager
def keeping_readers_out(checkpoint: Path) -> Iterator[bool]:
    """Yield whether nothing reads a checkpoint. If so, new readers wait until this context ends."""
    with ExitStack() as files:
        unread = True
        try:
            file = files.enter_context((checkpoint / SUMMARY).open("r+b"))  # NFS needs this mode.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            unread = False
        except OSError:  # The file system has no locks.
            pass
        yield unread


def _is_gone(checkpoint: Path) -> bool:
    if step_of(checkpoint) is None:
        return False
    return not os.path.exists(checkpoint) or os.path.exists(checkpoint / PRUNED)


def _gone(checkpoint: Path) -> InputError:
    if not (steps := ", ".join(map(str, checkpoints(checkpoint.parent)))):
        return InputError(f"there is no checkpoint {checkpoint}")
    return InputError(
        f"there is no checkpoint {checkpoint}; its run may have pruned it, and now has those of "
        f"steps {steps}"
    )
