"""Start a job's ranks on this machine."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from hybrid3d import screen
from hybrid3d.config.schema import Trainer
from hybrid3d.errors import InputError, Restart
from hybrid3d.parallel_state.devices import hide_gpus_if_asked
from hybrid3d.parallel_state.environment import RENDEZVOUS, STARTED
from hybrid3d.parallel_state.nvml import visible_gpus
from hybrid3d.processes import STOP_SIGNALS, kill_group
from hybrid3d.runs.fallbacks import KINDS
from hybrid3d.runs.folder import JOB
from hybrid3d.terminal import print_error

MOST_RESTARTS = sum(limit or 0 for limit, _ in KINDS.values())
SAME_REQUEST_S = 1  # Shells and supervisors send several signals for one request within this time.


class StopSignals:
    """Tells one request to stop, which may arrive as several signals, from a second one."""

    def __init__(self) -> None:
        self.first: int | None = None
        self.insisted = False
        self._first_time = 0.0

    def hear(self, number: int, _: object) -> None:
        if self.first is None:
            self.first = number
            self._first_time = time.monotonic()
        elif number != signal.SIGHUP:  # A terminal that closes does not ask for haste.
            self.insisted |= time.monotonic() - self._first_time >= SAME_REQUEST_S


# Each rank of a training command runs this module, with these first arguments.
RANK_PROGRAMS = {
    "train": ["hybrid3d.main_ppo"],
    "sft": ["hybrid3d.main_sft"],
    "dpo": ["hybrid3d", "dpo"],
    "rm": ["hybrid3d", "rm"],
}


def local_ranks(trainer: Trainer) -> int:
    hide_gpus_if_asked(trainer.device)
    if (nodes := trainer.nnodes or 1) > 1:
        raise InputError(
            f"trainer.nnodes={nodes}: start a job on several nodes with scripts/slurm/, "
            "or with torchrun or srun as `-m hybrid3d.main_ppo`"
        )
    if trainer.n_gpus_per_node:
        return trainer.n_gpus_per_node
    return max(1, len(visible_gpus().gpus))


def launch(module: str, arguments: Sequence[str], ranks: int, stdout: IO[str] | None = None) -> int:
    """Run `python -m module` on each rank, and return the exit status.

    The first rank to fail ends the others and sets the status. All are started again if it asks
    for a restart. A first stop signal is forwarded to the ranks, and a later one kills them.
    """
    signals = StopSignals()
    # Signals that are ignored, as under nohup, stay ignored.
    wanted = [n for n in STOP_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]
    before = {n: signal.signal(n, signals.hear) for n in wanted}
    shared = {JOB: uuid.uuid4().hex} | os.environ
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
    # Files in the current folder must not hide libraries, unless it is the checkout that runs.
    safe_path = [] if Path.cwd() == Path(__file__).parents[1] else ["-P"]
    try:
        for attempt in range(1 + MOST_RESTARTS):
            if attempt:
                print_error("hybrid3d: restarting")
                shared.pop(STARTED, None)
            command = [sys.executable, *safe_path, "-m", module, *arguments]
            status = _run_once(command, ranks, shared, stdout, signals)
            if status != Restart.exit_status or signals.first:
                break
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status


def _run_once(
    command: list[str],
    ranks: int,
    env: Mapping[str, str],
    stdout: IO[str] | None,
    signals: StopSignals,
) -> int:
    processes, forwarded = [], False
    with tempfile.TemporaryDirectory(prefix="hybrid3d-") as folder:
        try:
            for rank in range(ranks):
                own = {RENDEZVOUS: f"file://{folder}/meeting", "RANK": str(rank)}
                own = {**env, **own, "LOCAL_RANK": str(rank)}
                processes.append(
                    subprocess.Popen(command, env=own, stdout=stdout, start_new_session=True)
                )
            while not signals.insisted:
                if signals.first and not forwarded:
                    note = "stopping after this step and a save; a second signal stops at once"
                    print_error(f"hybrid3d: {note}")
                    for process in processes:
                        process.send_signal(signal.SIGTERM)
                    forwarded = True
                statuses = [process.poll() for process in processes]
                if failed := [(rank, status) for rank, status in enumerate(statuses) if status]:
                    if signals.first and abs(failed[0][1]) % 128 == signal.SIGTERM:
                        break
                    return _report_exit(*failed[0], alone=ranks == 1)
                if None not in statuses:
                    break
                time.sleep(0.1)
            return 128 + signals.first if signals.first else 0
        finally:
            for process in processes:
                kill_group(process)
            screen.erase()  # A rank that was killed has left its progress bars.


def _report_exit(rank: int, status: int, alone: bool) -> int:
    if status > 0:  # The rank has already printed its error.
        return status
    hint = ", which often means that host memory ran out" * (status == -signal.SIGKILL)
    print_error(f"hybrid3d: rank {rank} was ended by {signal.Signals(-status).name}{hint}")
    if status == -signal.SIGABRT and not alone:  # NCCL aborts a rank when a collective fails.
        print_error("hybrid3d: its stacks are above, or in the output's fallbacks/")
        return Restart.exit_status
    return 128 - status
