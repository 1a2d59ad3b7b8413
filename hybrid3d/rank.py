"""The life of one rank's process: from its arguments to a job and a world, and its exit."""

import faulthandler
import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from hybrid3d.config import Config, load_config
from hybrid3d.errors import InputError, Restart, RunError, exit_on_error
from hybrid3d.monitor.console import send_logs_to_console
from hybrid3d.parallel_state.cluster import Cluster, local_card
from hybrid3d.parallel_state.environment import RENDEZVOUS, Place, find_place, prepare_environment
from hybrid3d.planner.job import Job, resolve
from hybrid3d.planner.search import plan_for_training
from hybrid3d.processes import die_with_parent
from hybrid3d.runs.folder import JOB
from hybrid3d.runs.stopping import StopRequest

if TYPE_CHECKING:
    from hybrid3d.parallel_state.world import World

log = logging.getLogger("hybrid3d")

REFUSED = "HYBRID3D_REFUSED"  # a file that tells the Slurm script not to try again
PEER_PATIENCE_S = 2  # if another rank died first, the launcher ends this one meanwhile


def plan_job(config: Config, place: Place, notices: list[str], trains: bool = True) -> Job:
    """On GPUs, a job that trains is fitted to their memory."""
    if not (trains and (card := local_card(place.local_size))):
        return resolve(config, place.size)
    return plan_for_training(config, Cluster(card, place.size, place.local_size), notices)


def run_rank(
    work: Callable[[Job, "World"], int | None], arguments: Sequence[str], trains: bool = True
) -> NoReturn:
    """`work` may return an exit status."""
    with exit_on_error():
        place = find_place()
    if RENDEZVOUS in os.environ:
        die_with_parent()
    send_logs_to_console(place.rank)
    faulthandler.enable(sys.__stderr__ or 2)  # the stacks, if a library aborts the process
    status = 1
    try:
        with exit_on_error(patience_s=10 * (place.rank > 0)):
            job, world = _start(place, arguments, trains)
            with _watched(job, world):
                status = work(job, world) or 0
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else 1
        if status == InputError.exit_status and REFUSED in os.environ:
            Path(os.environ[REFUSED]).touch()
    except BaseException:
        print(f"hybrid3d: rank {place.rank} failed:\n{traceback.format_exc()}", file=sys.stderr)
    finally:
        _exit(status)


def _exit(status: int) -> NoReturn:
    """Tearing down NCCL would wait for other ranks, which may be gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _start(place: Place, arguments: Sequence[str], trains: bool) -> tuple[Job, "World"]:
    notices = prepare_environment(place)
    config = load_config(arguments, notices)
    _check_place(config, place)
    job = plan_job(config, place, notices, trains)
    for notice in notices + job.notices():
        log.warning(notice)
    if job.fallbacks.counts["failed_collective"]:
        os.environ.setdefault("NCCL_ALGO", "Ring")
    # One queue makes TP's collectives start before the products that they overlap; FSDP needs more.
    connections, roles = os.environ.get("HYBRID3D_TP_CONNECTIONS"), job.roles.values()
    if connections and job.actor.layout.tp > 1 and all(r.strategy == "megatron" for r in roles):
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", connections)

    from hybrid3d.parallel_state.world import join  # torch reads the environment on import

    world = join(place, config.actor_rollout_ref.nccl_timeout)
    if not world.agrees_on(job.fallbacks.counts):
        # A network file system may just be slow to show a new file.
        raise Restart("the ranks see different fallbacks/ in trainer.default_local_dir")
    chosen = [(r.layout, r.forward_budget, r.update_budget, r.parked) for r in roles]
    if not world.agrees_on((chosen, job.generation)):
        raise InputError("the ranks have chosen different layouts or budgets, as their GPUs differ")
    if world.device.type == "cuda" and world.ranks_on_device > 1:
        log.warning(f"{world.ranks_on_device} ranks share a GPU, which works but is slow")
    return job, world


@contextmanager
def _watched(job: Job, world: "World") -> Iterator[None]:
    """A collective that fails, or a rank that is stuck, asks for a restart with a fallback."""
    fallbacks, seconds = job.fallbacks, 0.9 * world.timeout.total_seconds()  # ahead of NCCL's own

    def restart(fault: str) -> NoReturn:
        fault = f"rank {world.rank}, in phase {world.watchdog.phase}, {fault}"
        if StopRequest.heard or fallbacks.another_rank_failed():  # torchrun signals the survivors
            raise RunError(f"{fault}, after another rank had failed")
        print(f"hybrid3d: the stacks of rank {world.rank}:", file=sys.stderr, flush=True)
        faulthandler.dump_traceback(sys.__stderr__ or 2)
        raise Restart(fallbacks.record("failed_collective", fault), on_all_ranks=False)

    def stuck() -> None:
        try:
            with exit_on_error():
                restart(f"made no progress for {seconds:.0f} s (actor_rollout_ref.nccl_timeout)")
        except SystemExit as exit:
            _exit(int(exit.code or 1))

    if world.size > 1:
        world.watchdog.start(seconds, stuck)
    try:
        yield
    except Exception as error:
        if not _is_failed_collective(error):
            fallbacks.note_own_failure()
            raise
        time.sleep(PEER_PATIENCE_S)
        where = "".join(traceback.format_tb(error.__traceback__))
        if not fallbacks.another_rank_failed():
            print(f"hybrid3d: rank {world.rank} was at:\n{where}", file=sys.stderr)
        restart(f"had a collective fail: {str(error).splitlines()[0]}")


def _is_failed_collective(error: Exception) -> bool:
    from torch.distributed import DistError

    return isinstance(error, DistError) or (type(error) is RuntimeError and "gloo" in str(error))


def _check_place(config: Config, place: Place) -> None:
    launched = {"n_gpus_per_node": place.local_size, "nnodes": place.size // place.local_size}
    for key, found in launched.items():
        if (wanted := getattr(config.trainer, key)) not in (None, found):
            raise InputError(f"trainer.{key}={wanted}, but the launcher started {found}")
    # Each node's torchrun counts only its own failures, so a restart could pass for a new run.
    restarts = (
        place.size > place.local_size and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    )
    if restarts and config.trainer.resume_mode != "auto" and JOB not in os.environ:
        raise InputError(
            f"trainer.resume_mode={config.trainer.resume_mode} under torchrun's --max-restarts on "
            f"several nodes needs {JOB} set to a name for this job"
        )


def import_libraries(on_gpu: bool) -> None:
    """Call before megatron-core or vLLM is imported anywhere else."""
    warnings.filterwarnings("ignore", module=r"megatron\.")  # mostly about optional libraries
    if not on_gpu:
        from hybrid3d import cpu

        cpu.install()
