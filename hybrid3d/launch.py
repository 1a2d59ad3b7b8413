"""Starting a job's ranks on this machine."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import IO

from hybrid3d.config import Config
from hybrid3d.errors import InputError
from hybrid3d.parallel_state.environment import RENDEZVOUS
from hybrid3d.processes import kill_group


def local_ranks(config: Config) -> int:
    if (nodes := config.trainer.nnodes or 1) > 1:
        raise InputError(
            f"trainer.nnodes={nodes}: start a job on several nodes with torchrun or srun, "
            "as `-m hybrid3d.main_ppo`"
        )
    if config.trainer.n_gpus_per_node:
        return config.trainer.n_gpus_per_node
    import torch  # slow, so only when it is needed

    return max(1, torch.cuda.device_count())


def launch(module: str, arguments: Sequence[str], ranks: int, stdout: IO[str] | None = None) -> int:
    """Run `python -m module` on each rank. The first to fail ends the rest and gives the status."""
    for ending in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(ending) == signal.SIG_DFL:  # not under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    processes = []
    with tempfile.TemporaryDirectory(prefix="hybrid3d-") as folder:
        shared = os.environ | dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
        shared[RENDEZVOUS] = f"file://{folder}/meeting"
        try:
            for rank in range(ranks):
                env = shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
                command = [sys.executable, "-m", module, *arguments]
                processes.append(
                    subprocess.Popen(command, env=env, stdout=stdout, start_new_session=True)
                )
            while True:
                statuses = [process.poll() for process in processes]
                if failed := [(rank, status) for rank, status in enumerate(statuses) if status]:
                    return _explain(*failed[0])
                if None not in statuses:
                    return 0
                time.sleep(0.1)
        except KeyboardInterrupt:
            print("hybrid3d: interrupted", file=sys.stderr)
            return 128 + signal.SIGINT
        finally:
            for process in processes:
                kill_group(process)


def _explain(rank: int, status: int) -> int:
    if status > 0:  # the rank has said why
        return status
    hint = ", which often means that host memory ran out" * (status == -signal.SIGKILL)
    print(
        f"hybrid3d: rank {rank} was ended by {signal.Signals(-status).name}{hint}", file=sys.stderr
    )
    return 128 - status
