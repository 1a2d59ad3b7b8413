"""Read the environment that hybrid3d's launcher, torchrun or srun gave this process."""

import os
import re
import resource
import subprocess
import time
from collections.abc import Mapping
from typing import NamedTuple

from hybrid3d.errors import InputError

RENDEZVOUS = "HYBRID3D_RENDEZVOUS"  # It holds a file:// address, so a local job needs no port.
STARTED = "HYBRID3D_STARTED"  # when the command began, in seconds since the epoch


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


def under_launcher(env: Mapping[str, str] = os.environ) -> bool:
    """Return whether a launcher such as torchrun or srun started this process as a rank.

    An srun step with only one task does not count.
    """
    return ("WORLD_SIZE" in env and "RANK" in env) or int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def find_place(env: Mapping[str, str] = os.environ) -> Place:
    if "WORLD_SIZE" in env and "RANK" in env:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        local_size = _local_size(env, size)
        return Place(rank, size, int(env.get("LOCAL_RANK", rank % local_size)), local_size)
    if "SLURM_STEP_NUM_TASKS" in env:  # srun sets this, but the batch script does not have it.
        size, local_size = int(env["SLURM_STEP_NUM_TASKS"]), _tasks_per_node(env)
        return Place(int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), local_size)
    return Place(0, 1, 0, 1)


def _tasks_per_node(env: Mapping[str, str]) -> int:
    return int(env["SLURM_STEP_NUM_TASKS"]) // int(env["SLURM_STEP_NUM_NODES"])


def _local_size(env: Mapping[str, str], size: int) -> int:
    """Find the ranks per node, which wrappers around srun or mpirun often do not export."""
    for name in "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE":
        if name in env:
            return int(env[name])
    if int(env.get("SLURM_STEP_NUM_TASKS", 0)) == size:
        return _tasks_per_node(env)
    if size == 1 or env.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1", "::1"):
        return size
    raise InputError("the launcher must set LOCAL_WORLD_SIZE, the number of ranks on each node")


def rendezvous(place: Place, env: Mapping[str, str] = os.environ) -> str:
    """Return the address where the ranks meet, as torch.distributed's `init_method`."""
    if RENDEZVOUS in env:
        return env[RENDEZVOUS]
    if "MASTER_ADDR" in env and "MASTER_PORT" in env:
        return "env://"
    host = env.get("MASTER_ADDR", "127.0.0.1")
    if place.size > place.local_size and "MASTER_ADDR" not in env:
        command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
        host = subprocess.check_output(command, text=True).split()[0]
    port = env.get("MASTER_PORT") or 20000 + int(env["SLURM_JOB_ID"]) % 10000
    return f"tcp://{host}:{port}"


def note_start() -> None:
    """Record that the command begins now, unless the process that launched this one has done so."""
    os.environ.setdefault(STARTED, str(time.time()))


def seconds_since_start() -> float:
    note_start()
    return time.time() - float(os.environ[STARTED])


def compiles_into_job_folder(env: Mapping[str, str]) -> bool:
    """Tell whether Triton's cache is the one that hybrid3d makes for each Slurm job."""
    if "SLURM_JOB_ID" not in env or "TRITON_CACHE_MANAGER" in env:
        return False
    return env.get("TRITON_CACHE_DIR") == compile_caches(env)["TRITON_CACHE_DIR"]


def compile_caches(env: Mapping[str, str]) -> dict[str, str]:
    folder = f"{env.get('TMPDIR', '/tmp')}/hybrid3d-{os.getuid()}-{env['SLURM_JOB_ID']}"
    names = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"
    return {name: f"{folder}/{name.partition('_')[0].lower()}" for name in names}


def _allow_open_files(ranks: int) -> None:
    """Raise the limit on open files, which is often 1,024, to what a job of this size needs.

    Each rank has a socket to every other rank in each of two gloo groups. Rank 0, which hosts the
    store, has a third socket to each.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < (needed := 3 * ranks + 256):
        raise InputError(
            f"{ranks} ranks need about {needed} open files each, and the hard limit is {hard}; "
            "have it raised (ulimit -Hn)"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**14 + 8 * ranks)), hard))


def _allow_locked_memory() -> None:
    """Raise the limit on locked memory, as InfiniBand locks the buffers that it sends from."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def prepare_environment(place: Place) -> list[str]:
    """Set the environment variables that torch and vLLM read on import, and return any notices."""
    cores = max(1, len(os.sched_getaffinity(0)) // place.local_size)
    defaults = {
        "OMP_NUM_THREADS": str(min(cores, 16)),
        "VLLM_HOST_IP": "127.0.0.1",  # Otherwise vLLM probes an outside address to find its own.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "ERROR",
        # These compile with nvcc, which nodes often lack. hybrid3d uses none of them.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",  # It would also reduce without peer access.
        "VLLM_USE_DEEP_GEMM": "0",
        "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # Otherwise its import starts two torch processes.
        "TRITON_CACHE_AUTOTUNING": "1",
        "TRITON_PRINT_AUTOTUNING": "0",  # Otherwise vLLM turns it on for the whole process.
        "TOKENIZERS_PARALLELISM": "true",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Otherwise each rank starts a compiler per core.
    }
    if place.rank > 0:
        defaults["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if place.size == place.local_size:
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if "SLURM_JOB_ID" in os.environ:  # By default all nodes would compile into one shared home.
        defaults |= compile_caches(os.environ)
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    _allow_open_files(place.size)
    _allow_locked_memory()

    notices = []
    for name in "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF":
        options = os.environ.get(name, "").split(",")
        incompatible = (
            r"\s*(expandable_segments:\s*True|max_split_size_mb|backend|garbage_collection)"
        )
        if dropped := [option for option in options if re.match(incompatible, option)]:
            os.environ[name] = ",".join(option for option in options if option not in dropped)
            notices.append(f"no effect (the lent block must stay mapped): {name}={dropped[0]}")
    return notices
