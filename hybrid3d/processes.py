"""Child processes that never outlive their parent."""

import ctypes
import os
import signal
import subprocess
from contextlib import suppress

PR_SET_PDEATHSIG = 1
STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1


def outlast_sigterm() -> None:
    """Slurm sends it to all of a job's processes, and the step needs this one until it ends."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def die_with_parent() -> None:
    """Called by the child. Linux then kills it when the thread that started it ends."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_group(process: "subprocess.Popen[bytes]") -> None:
    """Kill a child that leads its own session, with whatever it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
