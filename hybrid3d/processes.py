"""Make sure that child processes never outlive their parent."""

import ctypes
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from hybrid3d.relay import Relay

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
KILL_ALL = signal.SIGUSR2  # This signal tells a supervisor to kill its descendants.
ORPHANED = signal.SIGRTMAX  # Linux tells a supervisor with this that its parent has ended.
KILL_TIMEOUT_S = 30  # A process that is stuck in a driver may never die.
STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1

# A worker runs this copy of hybrid3d, wherever it is, and keeps that folder off its path.
WORKER_SCRIPT = (
    "import sys; sys.path.insert(0, sys.argv[1]); import hybrid3d; del sys.path[0]; "
    "import {} as worker; worker.main(*map(int, sys.argv[2:]))"
)
SUPERVISOR_SCRIPT = (
    "import sys; sys.path.insert(0, sys.argv[1]); from hybrid3d.processes import run_supervised; "
    "run_supervised(int(sys.argv[2]), sys.argv[3:])"
)
PYTHON_VARIABLES = "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH"  # It may need these to start.
COMMAND_ENVIRONMENT = "HYBRID3D_COMMAND_ENVIRONMENT"


class WorkerProcess(subprocess.Popen[bytes]):
    """A process that calls a module's `main` with a file descriptor, our id and `grace_s`."""

    def __init__(self, module: str, descriptor: int, grace_s: int = 0) -> None:
        arguments = map(str, [Path(__file__).parents[1], descriptor, os.getpid(), grace_s])
        # -P keeps files in the current folder from hiding libraries.
        command = [sys.executable, "-P", "-u", "-c", WORKER_SCRIPT.format(module), *arguments]
        with Relay(to_stderr=False) as stdout, Relay(to_stderr=True) as stderr:
            self.relays = stdout, stderr
            super().__init__(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout.pipe,
                stderr=stderr.pipe,
                pass_fds=[descriptor],
                start_new_session=True,
            )


def supervised(command: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return the command line and environment of a supervisor that runs `command` with `env`.

    It kills the command and its children when we end, or when we send it SIGTERM.
    """
    arguments = map(str, [Path(__file__).parents[1], os.getpid()])
    own = {name: os.environ[name] for name in PYTHON_VARIABLES if name in os.environ}
    own[COMMAND_ENVIRONMENT] = json.dumps(env)
    return [sys.executable, "-P", "-c", SUPERVISOR_SCRIPT, *arguments, *command], own


def run_supervised(parent: int, command: list[str]) -> None:
    """Become the supervisor that `supervised` describes."""
    supervise(parent, 0, 1)
    try:
        os.execvpe(command[0], command, json.loads(os.environ[COMMAND_ENVIRONMENT]))
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")


def outlast_sigterm() -> None:
    """Ignore SIGTERM in this process, but not in those that it forks.

    Slurm sends SIGTERM to all of a job's processes, and the current step still needs this one.
    """
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def die_with_parent() -> None:
    """Have Linux kill the calling process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_group(process: "subprocess.Popen[bytes]") -> None:
    """Kill a child that leads its own session, with whatever it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def supervise(parent: int, *descriptors: int, grace_s: int = 0) -> None:
    """Fork, and return only in the child; the calling process stays behind as its supervisor.

    When the child or the process `parent` ends, the supervisor kills all its own descendants and
    exits. A separate process is needed because one that is killed or stuck cannot clean up after
    itself. The supervisor adopts orphans, so it also kills processes that started a new session. It
    closes its copies of the file `descriptors`, which only the child uses. If `parent` dies, the
    child has `grace_s` seconds to end by itself.
    """
    awaited = {KILL_ALL, ORPHANED, signal.SIGALRM, signal.SIGCHLD, signal.SIGTERM}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*awaited, *STOP_SIGNALS})
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ORPHANED if grace_s else KILL_ALL)
    if os.getppid() != parent:  # The parent ended before the death signal was set up.
        os._exit(0)
    if (child := os.fork()) == 0:
        os.setpgid(0, 0)
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    try:
        for descriptor in descriptors:
            os.close(descriptor)
        while not _is_the_end(received := signal.sigwaitinfo(awaited), parent, child):
            if received.si_signo == ORPHANED:
                signal.alarm(grace_s)
        _kill_descendants()
    finally:
        os._exit(0)


def _is_the_end(received: signal.struct_siginfo, parent: int, child: int) -> bool:
    """Tell whether a signal means that a supervisor must now kill its descendants."""
    if received.si_signo == signal.SIGTERM:  # Slurm's own does not: the step must be finished.
        return received.si_pid == parent
    return received.si_signo in (KILL_ALL, signal.SIGALRM) or child in _reap()


def _reap() -> list[int]:
    """Collect the children that have ended, and return their ids."""
    ended = []
    with suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.append(pid)
    return ended


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):  # They may fork meanwhile.
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        os.wait()
        _reap()


def stop_supervised(*supervisors: WorkerProcess) -> None:
    """Have children that called `supervise` kill all their descendants, and wait for that."""
    for supervisor in supervisors:
        supervisor.send_signal(KILL_ALL)
    for supervisor in supervisors:
        with suppress(subprocess.TimeoutExpired):
            supervisor.wait(KILL_TIMEOUT_S)
        for relay in supervisor.relays:
            relay.wait()
