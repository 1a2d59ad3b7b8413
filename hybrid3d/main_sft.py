"""One rank of `hybrid3d sft`, which is also `torchrun ... -m hybrid3d.main_sft`.

Slow imports are inside the functions, so that bad input is rejected before they run.
"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from hybrid3d.config import load_config
from hybrid3d.config.programs import SFT
from hybrid3d.job.job import Job
from hybrid3d.monitor.boards import check_wandb
from hybrid3d.startup.rank import run_rank

if TYPE_CHECKING:
    from hybrid3d.parallel_state.world import World


def fine_tune(job: Job, world: "World") -> int:
    """Run the job on this rank, and return its exit status."""
    with world.watchdog.watching_activity("start"):
        from hybrid3d.fit import run
        from hybrid3d.session import Session
        from hybrid3d.supervised.sft import SftTrainer

        if "wandb" in job.config.trainer.logger:
            world.broadcast_from_rank0(check_wandb)
    aborts = job.fallbacks.catching_aborts() if world.size > 1 else nullcontext()
    with Session.for_training(job, world) as session, aborts:
        trainer = SftTrainer(session)
        has_held_out_rows = session.parts.feed.validation_size > 0
        return run(session, trainer.step, trainer.validate if has_held_out_rows else None)


def main(arguments: Sequence[str]) -> NoReturn:
    """Run one rank of the SFT job that the command-line arguments describe, and exit."""
    run_rank(fine_tune, partial(load_config, arguments, program=SFT))


if __name__ == "__main__":
    main(sys.argv[1:])
