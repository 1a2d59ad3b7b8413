"""The life of one rank's process: from its arguments to a job and a world, and its exit."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from hybrid3d.config import Config, load_config
from hybrid3d.errors import InputError, exit_on_error
from hybrid3d.monitor.console import send_logs_to_console
from hybrid3d.parallel_state.environment import RENDEZVOUS, Place, find_place, prepare_environment
from hybrid3d.planner.job import Job, resolve
from hybrid3d.processes import die_with_parent

if TYPE_CHECKING:
    from hybrid3d.parallel_state.world import World

log = logging.getLogger("hybrid3d")


def run_rank(work: Callable[[Job, "World"], None], arguments: Sequence[str]) -> NoReturn:
    place = find_place()
    if RENDEZVOUS in os.environ:
        die_with_parent()
    send_logs_to_console(place.rank)
    status = 1
    try:
        with exit_on_error(patience_s=10 * (place.rank > 0)):
            work(*_start(place, arguments))
        status = 0
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else 1
    except BaseException:
        print(f"hybrid3d: rank {place.rank} failed:\n{traceback.format_exc()}", file=sys.stderr)
    finally:  # tearing down NCCL waits for other ranks, which may be gone
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _start(place: Place, arguments: Sequence[str]) -> tuple[Job, "World"]:
    notices = prepare_environment(place)
    config = load_config(arguments, notices)
    _check_place(config, place)
    job = resolve(config, place.size)
    for notice in notices:
        log.warning(notice)

    from hybrid3d.parallel_state.world import join  # torch reads the environment on import

    world = join(place, config.actor_rollout_ref.nccl_timeout)
    if world.device.type == "cuda" and world.ranks_on_device > 1:
        log.warning(f"{world.ranks_on_device} ranks share a GPU, which works but is slow")
    return job, world


def _check_place(config: Config, place: Place) -> None:
    launched = {"n_gpus_per_node": place.local_size, "nnodes": place.size // place.local_size}
    for key, found in launched.items():
        if (wanted := getattr(config.trainer, key)) not in (None, found):
            raise InputError(f"trainer.{key}={wanted}, but the launcher started {found}")


def import_libraries(on_gpu: bool) -> None:
    """Call before megatron-core or vLLM is imported anywhere else."""
    warnings.filterwarnings("ignore", module=r"megatron\.")  # mostly about optional libraries
    if not on_gpu:
        from hybrid3d import cpu

        cpu.install()
