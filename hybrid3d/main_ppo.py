"""One rank of a training run: `torchrun ... -m hybrid3d.main_ppo [CONFIG.yaml] [key=value ...]`.

Slow imports are inside the functions, so that bad input is rejected before they run.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from hybrid3d.config import load_config
from hybrid3d.errors import Disagreement, Restart, RunError
from hybrid3d.job.job import Job
from hybrid3d.monitor.boards import check_wandb
from hybrid3d.startup.rank import run_rank

if TYPE_CHECKING:
    from hybrid3d.parallel_state.world import World
    from hybrid3d.ppo.trainer import Trainer
    from hybrid3d.session import Session


@contextmanager
def open_trainer(job: Job, world: "World") -> Iterator["Trainer"]:
    """Check the WandB login and the algorithm's names, open a session, and yield its `Trainer`.

    Every rank must call this.
    """
    with world.watchdog.watching_activity("start"):
        from hybrid3d.ppo.algorithm import choose_algorithm
        from hybrid3d.ppo.trainer import Trainer
        from hybrid3d.session import Session

        if "wandb" in job.config.trainer.logger:
            world.broadcast_from_rank0(check_wandb)
        functions = choose_algorithm(job.config)
    with Session.for_training(job, world) as session:
        yield Trainer(session, functions)


def train(job: Job, world: "World") -> int:
    """Run the job on this rank, and return its exit status."""
    with open_trainer(job, world) as trainer:
        from hybrid3d.fit import run

        try:
            with job.fallbacks.catching_aborts() if world.size > 1 else nullcontext():
                return run(trainer.session, trainer.step)
        except Disagreement as error:
            fault = f"at step {trainer.session.step + 1}, before its update, {error}"
        trainer.session.checkpoints.saver.finish()
        if job.could_generate_at_training_tp:
            raise Restart(job.fallbacks.record("logprob_mismatch", fault))
        if tensor := _first_difference(trainer.session):
            raise RunError(f"{fault}. The first tensor that differs is {tensor}")
        cause = "All weights are equal, so the two differ in how they compute"
        if trainer.session.step:
            cause += ", or training has diverged, which `hybrid3d report` shows"
        raise RunError(f"{fault}. {cause}")


def _first_difference(session: "Session") -> str | None:
    """Describe the first weight that differs between vLLM and the trainer, or return None.

    Every rank must call this.
    """
    from hybrid3d.reshard.compare import checksums, first_difference

    job = session.job
    engines = session.parts.engines
    actor = engines.trained["actor"]
    manager = engines.manager
    assert manager and engines.replicas
    trained = checksums(((r, tensors["weight"]) for r, tensors in actor.state()), actor.dtype)
    with manager:
        weights = engines.replicas.engine.weights()
        generating = checksums(manager.generation_pieces(weights), actor.dtype)
    updated = (weight for weight in job.actor.model.weights() if job.actor.trains(weight.megatron))
    names = [name for weight in updated for name in weight.parts]
    return first_difference(names, trained, generating, job.generation.groups(), session.world)


def main(arguments: Sequence[str]) -> NoReturn:
    """Run one rank of the training job that the command-line arguments describe, and exit."""
    run_rank(train, partial(load_config, arguments))


if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(str(__doc__).splitlines()[0])
        sys.exit()
    main(sys.argv[1:])
