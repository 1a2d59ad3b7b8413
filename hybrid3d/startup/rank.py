"""Start a rank's process (load the config, plan the job, join the other ranks), and exit it."""

import faulthandler
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from hybrid3d import display, progress
from hybrid3d.config import Config, load_config
from hybrid3d.config.programs import Program
from hybrid3d.config.schema import Trainer
from hybrid3d.errors import InputError, Restart, RunError, exit_on_error
from hybrid3d.garbage import collecting_rarely
from hybrid3d.job.job import Job, resolve
from hybrid3d.job.lora import with_resumed_targets
from hybrid3d.job.roles import Reader, read_model
from hybrid3d.job.tower_choice import search_on_rank0, with_tower_for_data
from hybrid3d.models.hub import shared_model_folder
from hybrid3d.monitor.console import send_logs_to_console
from hybrid3d.parallel_state.cluster import Cluster, local_card, local_host_memory
from hybrid3d.parallel_state.devices import choose_device, hide_gpus_if_asked
from hybrid3d.parallel_state.environment import (
    RENDEZVOUS,
    Place,
    find_place,
    note_start,
    prepare_environment,
)
from hybrid3d.parallel_state.store import connect
from hybrid3d.parallel_state.watchdog import Watchdog
from hybrid3d.planner.search import plan_for_training
from hybrid3d.processes import die_with_parent
from hybrid3d.runs.fallbacks import Fallbacks
from hybrid3d.runs.folder import JOB
from hybrid3d.runs.stopping import StopRequest
from hybrid3d.terminal import print_error

if TYPE_CHECKING:
    from hybrid3d.parallel_state.world import World

log = logging.getLogger("hybrid3d")

REFUSED = "HYBRID3D_REFUSED"  # a file that tells the Slurm script not to try again
PEER_PATIENCE_S = 2  # if another rank died first, the launcher ends this one meanwhile


_joined: list["World"] = []

Loader = Callable[[list[str]], Config]
Planner = Callable[[Config, Place, list[str], Reader], Job]


def plan_job(config: Config, place: Place, notices: list[str], read: Reader = read_model) -> Job:
    """Build the training `Job`. On GPUs, unset layout and memory keys are chosen to fit memory."""
    hide_gpus_if_asked(config.trainer.device)
    config = with_resumed_targets(config)
    if not (card := local_card(place.local_size)):
        return resolve(config, place.size, read)
    cluster = Cluster(card, place.size, place.local_size, local_host_memory())
    return plan_for_training(config, cluster, notices, read)


def run_rank(
    work: Callable[[Job, "World"], int | None],
    load: Loader,
    plan: Planner = plan_job,
) -> NoReturn:
    """Run one rank of a command: load and plan the job, join the others, call `work`, and exit.

    `load` and `plan` add their notices to the list that they get. `work` may return an exit status.
    """
    note_start()
    with exit_on_error():
        place = find_place()
    if RENDEZVOUS in os.environ:
        die_with_parent()
    send_logs_to_console(place.rank)
    faulthandler.enable(sys.__stderr__ or 2)  # the stacks, if a library aborts the process
    status = 1
    try:
        with exit_on_error(patience_s=10 * (place.rank > 0)), progress.phase():
            job, world = _start(place, load, plan)
            with _restarting_after_failed_collectives(job.fallbacks, world):
                status = work(job, world) or 0
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else 1
        if status == InputError.exit_status and REFUSED in os.environ:
            Path(os.environ[REFUSED]).touch()
    except KeyboardInterrupt:  # It came before the first step, or after the last save.
        status = 128 + signal.SIGINT
    except BaseException:
        print_error(f"hybrid3d: rank {place.rank} failed:\n{traceback.format_exc()}")
    finally:
        _exit(status)


def start_in_users_process(arguments: Sequence[str], program: Program) -> tuple[Job, "World"]:
    """Start this process as a rank for a user's own script, and return the `Job` and `World`.

    Unlike `run_rank`, this leaves error handling and exiting to the caller.
    """
    place = find_place()
    send_logs_to_console(place.rank)
    with progress.phase("start"):
        return _start(place, partial(load_config, arguments, program=program), plan_job)


def _exit(status: int) -> NoReturn:
    """End the process at once, as tearing down NCCL would wait for ranks that may be gone."""
    display.stop()
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def _start(place: Place, load: Loader, plan: Planner) -> tuple[Job, "World"]:
    notices = prepare_environment(place)
    config = load(notices)
    _check_place(config.trainer, place)
    if place.rank == 0 and "console" in config.trainer.logger:
        display.start()
    timeout = config.actor_rollout_ref.nccl_timeout
    read = partial(read_model, find=partial(shared_model_folder, place, timeout))
    with progress.phase("planning the job"):
        with suppress(InputError):  # Planning reports a bad model, with any other refusals.
            config = with_tower_for_data(config, read, partial(search_on_rank0, place, timeout))
        job = plan(config, place, notices, read)
    for notice in notices + job.notices():
        log.warning(notice)
    if job.fallbacks.counts["failed_collective"]:
        os.environ.setdefault("NCCL_ALGO", "Ring")
    # One queue makes TP's collectives start before the products that they overlap; FSDP needs more.
    connections = os.environ.get("HYBRID3D_TP_CONNECTIONS", "1")
    roles = job.roles.values()
    if connections and job.actor.layout.tp > 1 and all(r.strategy == "megatron" for r in roles):
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", connections)

    if not _joined:  # a user's process may try again after bad input
        with progress.phase("importing torch and meeting the ranks"), collecting_rarely():
            _joined.append(_join(job, place))
    world = _joined[0]
    if not world.agrees_on(job.fallbacks.counts):
        # A network file system may just be slow to show a new file.
        raise Restart("the ranks see different fallbacks/ in trainer.default_local_dir")
    chosen = [(r.layout, r.forward_budget, r.update_budget, r.offloaded) for r in roles]
    if not world.agrees_on((chosen, job.generation)):
        raise InputError("the ranks have chosen different layouts or budgets, as their GPUs differ")
    if world.device.type == "cuda" and world.ranks_on_device > 1:
        log.warning(f"{world.ranks_on_device} ranks share a GPU, which works but is slow")
    return job, world


def _join(job: Job, place: Place) -> "World":
    from hybrid3d.parallel_state.world import join  # torch reads the environment on import

    timeout, watchdog = job.config.actor_rollout_ref.nccl_timeout, Watchdog()
    device = choose_device(job.config.trainer.device, place.local_rank)
    store, stuck = (
        connect(place, timeout),
        partial(_exit_stuck, job.fallbacks, place.rank, watchdog),
    )
    watchdog.start(0.9 * timeout, store, place.rank, place.size, stuck)  # ahead of NCCL's own limit
    with watchdog.watching_activity("start"):
        return join(place, device, store, timeout, watchdog)


def _ask_for_restart(fallbacks: Fallbacks, rank: int, phase: str, fault: str) -> NoReturn:
    fault = f"rank {rank}, in phase {phase}, {fault}"
    if StopRequest.heard or fallbacks.another_rank_failed():  # torchrun signals the survivors
        raise RunError(f"{fault}, after another rank had failed")
    print_error(f"hybrid3d: the stacks of rank {rank}:")
    faulthandler.dump_traceback(sys.__stderr__ or 2)
    raise Restart(fallbacks.record("failed_collective", fault), on_all_ranks=False)


def _exit_stuck(fallbacks: Fallbacks, rank: int, watchdog: Watchdog, fault: str) -> None:
    """End the process from the watchdog's thread, even if the output folder's disk hangs too."""
    threading.Timer(10, os._exit, [Restart.exit_status]).start()
    fault += " (actor_rollout_ref.nccl_timeout)"
    try:
        with exit_on_error():
            _ask_for_restart(fallbacks, rank, watchdog.phase, fault)
    except SystemExit as exit:
        _exit(int(exit.code or 1))


@contextmanager
def _restarting_after_failed_collectives(fallbacks: Fallbacks, world: "World") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _is_failed_collective(error):
            if not isinstance(error, InputError):  # A refused job leaves no trace.
                fallbacks.note_own_failure()
            raise
        time.sleep(PEER_PATIENCE_S)
        where = "".join(traceback.format_tb(error.__traceback__))
        if not fallbacks.another_rank_failed():
            print_error(f"hybrid3d: rank {world.rank} was at:\n{where}")
        fault = f"had a collective fail: {str(error).splitlines()[0]}"
        _ask_for_restart(fallbacks, world.rank, world.watchdog.phase, fault)


def _is_failed_collective(error: Exception) -> bool:
    from torch.distributed import DistError

    return isinstance(error, DistError) or (type(error) is RuntimeError and "gloo" in str(error))


def _check_place(trainer: Trainer, place: Place) -> None:
    launched = {"n_gpus_per_node": place.local_size, "nnodes": place.size // place.local_size}
    for key, found in launched.items():
        if (wanted := getattr(trainer, key)) not in (None, found):
            raise InputError(f"trainer.{key}={wanted}, but the launcher started {found}")
    # Each node's torchrun counts only its own failures, so a restart could pass for a new run.
    restarts = (
        place.size > place.local_size and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    )
    if restarts and trainer.resume_mode != "auto" and JOB not in os.environ:
        raise InputError(
            f"trainer.resume_mode={trainer.resume_mode} under torchrun's --max-restarts on "
            f"several nodes needs {JOB} set to a name for this job"
        )
