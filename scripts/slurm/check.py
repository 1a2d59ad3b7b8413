"""Refuse a job that cannot run in this allocation; else print its ranks per node and its folder."""

import os
import sys

from hybrid3d.config import load_config
from hybrid3d.errors import InputError, exit_on_error
from hybrid3d.parallel_state.environment import Place
from hybrid3d.runs import folder
from hybrid3d.startup.rank import plan_job

RANKS = "HYBRID3D_RANKS_PER_NODE"

with exit_on_error():
    config, nodes = load_config(sys.argv[1:]), int(os.environ["SLURM_JOB_NUM_NODES"])
    ranks = os.environ.get(RANKS) or os.environ.get("SLURM_GPUS_ON_NODE")
    ranks = ranks or str(config.trainer.n_gpus_per_node or "")
    if not ranks:
        raise InputError(f"the job has no GPUs: use --gpus-per-node, or set {RANKS} for CPU ranks")
    if not ranks.isdecimal() or int(ranks) < 1:
        raise InputError(f"the ranks per node ({RANKS}) must be a positive number, not {ranks}")
    for key, found in {"nnodes": nodes, "n_gpus_per_node": int(ranks)}.items():
        if (wanted := getattr(config.trainer, key)) not in (None, found):
            raise InputError(f"trainer.{key}={wanted}, but the job has {found}")
    plan_job(config, Place(0, nodes * int(ranks), 0, int(ranks)), [])
    folder.check_writable(config.trainer)
    print(int(ranks), folder.root(config.trainer))
