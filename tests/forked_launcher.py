"""Running a `hybrid3d` command whose launcher forks its ranks, which saves them their imports."""

import ctypes
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import psutil

from hybrid3d import cli, launch
from hybrid3d.processes import PR_SET_CHILD_SUBREAPER, STOP_SIGNALS


class Ended(NamedTuple):
    status: int
    output: str
    left_behind: int  # processes


class ForkedRank:
    """As much of `Popen` as the launcher uses, for a command `python -m MODULE ...`."""

    fault = None

    def __init__(self, command, env, stdout, start_new_session):
        self.returncode = None
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        self.pid = os.fork()
        if self.pid == 0:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if self.pid == 0:
            self._be_the_rank(command[command.index("-m") + 1 :], env)

    def _be_the_rank(self, arguments, env):
        try:
            os.setsid()
            os.environ.update(env)
            sys.argv = arguments
            if ForkedRank.fault:
                ForkedRank.fault(int(env["RANK"]))
            runpy.run_module(arguments[0], run_name="__main__")
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(99)

    def poll(self, options=os.WNOHANG):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, options)
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self):
        return self.poll(0)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _launcher(arguments, fault, folder):
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    for number in STOP_SIGNALS:  # The tests may run under nohup, or in the background.
        signal.signal(number, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # Orphans become our children.
    ForkedRank.fault = fault
    launch.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedRank})
    try:
        status = cli.main(arguments)
    except SystemExit as exit:
        status = exit.code
    _, alive = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=30)
    for process in alive:
        process.kill()
    (folder / "left").write_text(str(len(alive)))
    sys.exit(status)


def hybrid3d(*arguments, fault=None):
    """Run a command to its end. Each rank calls `fault(rank)` first."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        process = multiprocessing.get_context("forkserver").Process(
            target=_launcher, args=([*map(str, arguments)], fault, folder)
        )
        process.start()
        process.join(300)
        process.kill()
        output = (folder / "output").read_text()
        assert (folder / "left").exists(), output
        return Ended(process.exitcode, output, int((folder / "left").read_text()))
