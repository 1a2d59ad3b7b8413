"""Keeps track of a session's finished steps, and saves them as checkpoints."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d.batch.trajectory import Group
from hybrid3d.checkpoint.rollouts import Rollouts, as_saved, settings_of
from hybrid3d.checkpoint.saver import Saver
from hybrid3d.checkpoint.schedule import Save, state_bytes
from hybrid3d.config import Config
from hybrid3d.data.order import Position
from hybrid3d.models.classifier import pad_token_id, write_classifier_config
from hybrid3d.parallel_state.world import World
from hybrid3d.runs.fallbacks import Fallbacks
from hybrid3d.runs.folder import checkpoints, root
from hybrid3d.startup.parts import Parts


class Finished(NamedTuple):
    """The state after the last finished step, which a save in the middle of the next one stores."""

    step: int
    position: Position
    pending: list[Group]  # the groups in flight
    updates_applied: int


class Checkpoints:
    """Saves a session's models with their place in the data. Creating it is a collective."""

    def __init__(self, config: Config, parts: Parts, fallbacks: Fallbacks, world: World) -> None:
        self._config = config
        self._parts = parts
        self._fallbacks = fallbacks
        self._world = world
        self._folder = root(config.trainer)
        keep = config.trainer.max_actor_ckpt_to_keep or 0
        self.saver = Saver(
            world, config.actor.checkpoint.async_save, keep, self._write_actors_files
        )
        self.size = 0  # of a checkpoint, in bytes
        self._program_state: dict[str, Any] = {}

        step = parts.loaded.step if parts.loaded else 0
        # A run may have resumed from a checkpoint that its own folder does not have.
        saved = world.broadcast_from_rank0(lambda: checkpoints(self._folder))
        self.saved_step = step if step in saved else None
        if parts.learners:
            self.remember_step(step)

    def _write_actors_files(self, folder: Path) -> None:
        """Put what this run has made of the actor's files into a checkpoint's copy of them."""
        chat = self._parts.chat
        chat.write_files(folder)
        model = self._parts.learners["actor"].engine.role.model
        if model.head == "reward":
            write_classifier_config(folder, model, pad_token_id(model, chat.tokenizer))

    def prepare(self) -> None:
        """Take what checkpoints need from the models' folders. A collective."""
        roles = [each.engine.role for each in self._parts.learners.values()]
        with self._world.watchdog.watching_activity("start"):
            base_files = self.saver.prepare(roles, self._folder)
        self.size = state_bytes(roles) + base_files.size

    def remember_step(self, step: int) -> None:
        """Note that a step has just been finished."""
        collector = self._parts.collector
        groups = collector.pending if collector else []
        pending = [list(map(as_saved, group)) for group in groups]
        self._finished = Finished(step, self._parts.feed.order.position, pending, self._updates())

    def remember_state(self, kl_coefficient: float, state: dict[str, Any]) -> None:
        """Keep a copy of what the program has to save, for the next checkpoint."""
        try:
            copied = json.loads(json.dumps(state))
        except TypeError as error:
            raise ValueError(f"session.state may hold only what JSON can: {error}") from None
        self._program_state = {"kl_coefficient": kl_coefficient, "state": copied}

    def _updates(self) -> int:
        return sum(learner.updates_applied for learner in self._parts.learners.values())

    @property
    def finished_step(self) -> int:
        """The last step that was not skipped, which is the one that a save would store."""
        return self._finished.step

    @property
    def has_unsaved_steps(self) -> bool:
        return self.finished_step not in (0, self.saved_step)

    @property
    def is_amid_updates(self) -> bool:
        """Whether an unfinished step has already changed some weights."""
        return self._updates() != self._finished.updates_applied

    def save(self, wait: bool = True) -> Path:
        """Save the finished steps, unless that has been done, and return the checkpoint."""
        if self.finished_step != self.saved_step:
            self.start_saving(Save())
        if wait:
            self.saver.finish()
        return self._checkpoint_folder()

    def _checkpoint_folder(self) -> Path:
        return self._folder / f"global_step_{self.finished_step}"

    def start_saving(self, save: Save) -> None:
        """Save the finished steps. Under `async_save`, `saver.finish` completes the checkpoint."""
        parts = self._parts
        assert parts.experiment, "this session does not train"
        run = {
            "step": self.finished_step,
            "dtype": self._config.model.dtype,
            "model_path": self._config.model.path,
            "data": self._finished.position.model_dump(),
            **self._program_state,
            "schedule_steps": {name: each.steps_done for name, each in parts.learners.items()},
            "origin": parts.experiment.origin.model_dump(),
            "inputs": parts.experiment.inputs,
            "timed": save.timed,
        }
        if parts.adapters:
            run["lora"] = parts.adapters.model_dump()
        pending = None
        if groups := self._finished.pending:
            places = parts.feed.places_of([group[0].prompt for group in groups])
            pending = Rollouts(groups, places, settings_of(self._config))
        engines = [each.engine for each in parts.learners.values()]
        folder = self._checkpoint_folder()
        self.saver.save(folder, engines, run, pending, parts.experiment.config, save.keep_timed)
        self.saved_step = self.finished_step
        self._fallbacks.note_saved(self._world)
