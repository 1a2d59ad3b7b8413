"""Starting a job's ranks on this machine."""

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

from hybrid3d.config import Config
from hybrid3d.errors import InputError, Restart
from hybrid3d.parallel_state.devices import hide_gpus_if_asked
from hybrid3d.parallel_state.environment import RENDEZVOUS
from hybrid3d.processes import STOP_SIGNALS, kill_group
from hybrid3d.runs.fallbacks import KINDS
from hybrid3d.runs.folder import JOB
from hybrid3d.terminal import print_error

MOST_RESTARTS = sum(limit or 0 for limit, _ in KINDS.values())


def local_ranks(config: Config) -> int:
    hide_gpus_if_asked(config.trainer.device)
    if (nodes := config.trainer.nnodes or 1) > 1:
        raise InputError(
            f"trainer.nnodes={nodes}: start a job on several nodes with scripts/slurm/, "
            "or with torchrun or srun as `-m hybrid3d.main_ppo`"
        )
    if config.trainer.n_gpus_per_node:
        return config.trainer.n_gpus_per_node
    import torch  # slow, so only when it is needed

    return max(1, torch.cuda.device_count())


def launch(module: str, arguments: Sequence[str], ranks: int, stdout: IO[str] | None = None) -> int:
    """Run `python -m module` on each rank. The first to fail ends the rest and gives the status.

    They are started again if one asks for that. A signal is passed on; a second one kills them.
    """
    heard: list[int] = []
    wanted = [n for n in STOP_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]  # as under nohup
    before = {n: signal.signal(n, lambda number, _: heard.append(number)) for n in wanted}
    shared = {JOB: uuid.uuid4().hex} | os.environ
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
    # Files in the current folder must not hide libraries, unless it is the checkout that runs.
    safe_path = [] if Path.cwd() == Path(__file__).parents[1] else ["-P"]
    try:
        for attempt in range(1 + MOST_RESTARTS):
            if attempt:
                print_error("hybrid3d: restarting")
            command = [sys.executable, *safe_path, "-m", module, *arguments]
            status = _run_once(command, ranks, shared, stdout, heard)
            if status != Restart.exit_status or heard:
                break
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status


def _run_once(
    command: list[str], ranks: int, env: Mapping[str, str], stdout: IO[str] | None, heard: list[int]
) -> int:
    processes, passed_on = [], False
    with tempfile.TemporaryDirectory(prefix="hybrid3d-") as folder:
        try:
            for rank in range(ranks):
                own = {RENDEZVOUS: f"file://{folder}/meeting", "RANK": str(rank)}
                own = {**env, **own, "LOCAL_RANK": str(rank)}
                processes.append(
                    subprocess.Popen(command, env=own, stdout=stdout, start_new_session=True)
                )
            while len(heard) < 2:
                if heard and not passed_on:
                    note = "stopping after this step and a save; a second signal stops at once"
                    print_error(f"hybrid3d: {note}")
                    for process in processes:
                        process.send_signal(signal.SIGTERM)
                    passed_on = True
                statuses = [process.poll() for process in processes]
                if failed := [(rank, status) for rank, status in enumerate(statuses) if status]:
                    if heard and abs(failed[0][1]) % 128 == signal.SIGTERM:
                        break
                    return _explain(*failed[0], alone=ranks == 1)
                if None not in statuses:
                    return 0
                time.sleep(0.1)
            return 128 + heard[0]
        finally:
            for process in processes:
                kill_group(process)


def _explain(rank: int, status: int, alone: bool) -> int:
    if status > 0:  # the rank has said why
        return status
    hint = ", which often means that host memory ran out" * (status == -signal.SIGKILL)
    print_error(f"hybrid3d: rank {rank} was ended by {signal.Signals(-status).name}{hint}")
    if status == -signal.SIGABRT and not alone:  # as NCCL ends a rank
        print_error("hybrid3d: its stacks are above, or in the output's fallbacks/")
        return Restart.exit_status
    return 128 - status
