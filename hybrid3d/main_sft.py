"""One rank of `hybrid3d sft`, `dpo` or `rm`. The first is also `torchrun -m hybrid3d.main_sft`.

Slow imports are inside the functions, so that bad input is rejected before they run.
"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from hybrid3d.config import load_config
from hybrid3d.config.programs import PROGRAMS
from hybrid3d.job.job import Job
from hybrid3d.monitor.boards import check_wandb
from hybrid3d.startup.rank import run_rank

if TYPE_CHECKING:
    from hybrid3d.parallel_state.world import World
    from hybrid3d.session import Session


def fine_tune(job: Job, world: "World") -> int:
    """Run the job on this rank, and return its exit status."""
    with world.watchdog.watching_activity("start"):
        from hybrid3d.session import Session

        if "wandb" in job.config.trainer.logger:
            world.broadcast_from_rank0(check_wandb)
    aborts = job.fallbacks.catching_aborts() if world.size > 1 else nullcontext()
    with Session.for_training(job, world) as session, aborts:
        return run_trainer(session)


def run_trainer(session: "Session") -> int:
    """Run the trainer of the session's command, and return the exit status."""
    from hybrid3d.fit import run
    from hybrid3d.supervised.dpo import DpoTrainer
    from hybrid3d.supervised.reward_model import RewardModelTrainer
    from hybrid3d.supervised.sft import SftTrainer

    trainers: dict[str, Any] = {"sft": SftTrainer, "dpo": DpoTrainer, "rm": RewardModelTrainer}
    trainer = trainers[session.config.command](session)
    has_held_out_rows = session.parts.feed.validation_size > 0
    return run(session, trainer.step, trainer.validate if has_held_out_rows else None)


def main(arguments: Sequence[str], command: str = "sft") -> NoReturn:
    """Run one rank of the job that a command's arguments describe, and exit."""
    run_rank(fine_tune, partial(load_config, arguments, program=PROGRAMS[command]))


if __name__ == "__main__":
    main(sys.argv[1:])
