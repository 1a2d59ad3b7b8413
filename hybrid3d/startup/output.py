"""Claiming the output folder, and finding the checkpoint that a run starts from."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hybrid3d.checkpoint.format import KINDS, damage_in, find_damage, read_summary
from hybrid3d.checkpoint.rollouts import FOLDER
from hybrid3d.config.copies import with_given
from hybrid3d.config.keys import PATH_KEYS
from hybrid3d.config.schema import Trainer
from hybrid3d.errors import InputError
from hybrid3d.job.job import Job
from hybrid3d.models.families import read_model_spec
from hybrid3d.parallel_state.world import World
from hybrid3d.runs import folder
from hybrid3d.runs.reading import reading
from hybrid3d.startup.experiment import Changes, check_command, check_tower

log = logging.getLogger(__name__)

START_AFRESH = (
    "; to start afresh, give this run its own trainer.experiment_name or "
    "trainer.default_local_dir, or set trainer.resume_mode=disable"
)


def claim_output(job: Job, world: World) -> tuple[Job, Path | None]:
    """Lock the output folder. Return the job that writes there, and any checkpoint to resume from.

    If `trainer.val_only` is set and the folder holds a training run, the output goes to a new
    `validation.N` subfolder instead, without the lock. Every rank must call this.
    """
    trainer = job.config.trainer
    on_rank0 = world.broadcast_from_rank0
    on_rank0(lambda: folder.check_writable(trainer))
    root = folder.root(trainer)
    apart = trainer.val_only and on_rank0(lambda: folder.holds_a_run(root))
    if not apart:
        on_rank0(lambda: folder.lock(root.resolve()))
        job.fallbacks.claim(root)
    if start := on_rank0(lambda: folder.starting_checkpoint(trainer)):
        with reading(start):
            _check_checkpoint(start, job, world)
    if apart:
        subfolder = on_rank0(lambda: folder.new_validation_folder(root))
        config = with_given(job.config, {"trainer.default_local_dir": str(subfolder)})
        job = replace(job, config=config)
        job.fallbacks.claim(folder.root(config.trainer))
    return job, start


def clear_output(
    trainer: Trainer, world: World, start: Path | None, step: int, changes: Changes, finished: bool
) -> None:
    """Move other runs' checkpoints and logs, and those after `step`, to an `earlier.N` folder.

    `start` is the checkpoint that this run resumes from, if any. A `finished` run has no step
    left, and so keeps its config and its scores. Every rank must call this.
    """
    goes_on = start is not None and not finished and not trainer.val_only
    rescores = goes_on and changes.of_scoring and trainer.val_before_train
    if start and goes_on and changes.listed:
        world.broadcast_from_rank0(lambda: folder.keep_config_of(start, folder.root(trainer)))
    if not start and world.broadcast_from_rank0(lambda: folder.is_restart(trainer)):
        log.warning("there is no checkpoint, so the run starts over")
    if aside := world.broadcast_from_rank0(lambda: folder.make_way(trainer, start, step, rescores)):
        log.warning(f"output that does not lead up to this start has been moved to {aside}")


def first_damage(
    checkpoint: Path, role: str, world: World, kinds: Sequence[str] = KINDS
) -> str | None:
    """Verify a model's checkpoint files by checksum, and return the first error message or None.

    Every rank must call this, and each reads a share of the files.
    """
    share = slice(world.rank, None, world.size)
    return _first_on_any_rank(find_damage(checkpoint, role, kinds, share), world)


def _first_on_any_rank(damage: str | None, world: World) -> str | None:
    return next(filter(None, world.gather(damage)), None)


def _check_checkpoint(start: Path, job: Job, world: World) -> None:
    run, trained = read_summary(start), {n: r for n, r in job.roles.items() if r.training}
    check_command(start, run, job.config, world)
    if not trained.keys() == run.models.keys() == run.schedule_steps.keys():
        have, want = (" and ".join(names) for names in (run.models, trained))
        raise InputError(f"{start} holds the {have}, and this run trains the {want}{START_AFRESH}")
    cure = f"delete {start}, or name another in resume_from_path"
    for name, role in trained.items():
        if damage := first_damage(start, name, world):
            raise InputError(f"{damage}; {cure}")
        saved = read_model_spec(start / name / "huggingface", role.model.head)
        saved = saved.with_tower(role.model.loads_tower)
        if replace(saved, max_positions=role.model.max_positions) != role.model.base:
            raise InputError(
                f"{start / name} is not of the model in {PATH_KEYS[name]}, or had another "
                f"override_config, which its config.json shows{START_AFRESH}"
            )
        check_tower(start, run, name, role)
    if (run.lora and run.lora.config) != job.actor.model.lora:
        raise InputError(f"{start} was trained with other LoRA settings than these{START_AFRESH}")
    if run.rollouts:
        share = dict(list(run.rollouts.crc32.items())[world.rank :: world.size])
        if damage := _first_on_any_rank(damage_in(start / FOLDER, share), world):
            raise InputError(f"{damage}; {cure}")
