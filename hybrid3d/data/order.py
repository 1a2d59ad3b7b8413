"""The order in which training prompts are drawn, and how it resumes from a checkpoint."""

import logging
from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from hybrid3d.config import Config
from hybrid3d.data.mix import Cursor, Mix, MixState, describe_shares
from hybrid3d.errors import InputError

log = logging.getLogger(__name__)


class Position(BaseModel):
    """How far a run has read its training data.

    Older checkpoints store only `epoch`, `drawn` and `rows`.
    """

    epoch: NonNegativeInt
    drawn: NonNegativeInt  # prompts, in this epoch
    rows: NonNegativeInt
    crc32: int | None = None  # of the prompts' messages, in order
    batch_size: PositiveInt | None = None
    shuffle: bool | None = None  # this and the seed give this epoch's order
    seed: NonNegativeInt | None = None
    step_offset: int = 0  # steps that were made with other data or another batch size
    mix: MixState | None = None  # If there is one, it gives the order, and epochs only count.


class Order:
    """Hands out the indices of one batch of prompts after another."""

    position: Position
    _order: np.ndarray

    def __init__(
        self, config: Config, rows: int, crc32: int, files: np.ndarray | None = None
    ) -> None:
        """Under `data.train_weights`, `files` has the number of each prompt's file."""
        self._config, self._size_key = config, config.draw_size_key
        strategy = config.trainer.v1.sampler.max_off_policy_strategy
        drops_stale = config.partial_rollouts and strategy == "drop"
        self._replaces_groups = config.algorithm.filter_groups.enable or drops_stale
        self._size: int = getattr(config.data, self._size_key)
        self._drops_last = config.generates
        if config.has_own_loop and not config.data.train_files:
            if not config.trainer.total_training_steps:
                raise InputError("without data.train_files, set trainer.total_training_steps")
        elif rows < self._size and self._drops_last:
            raise InputError(
                f"data.{self._size_key}={self._size} is more than the {rows} prompts "
                "of data.train_files"
            )
        elif not rows:
            raise InputError("data.train_files has no rows")
        start = Position(epoch=0, drawn=0, rows=rows, crc32=crc32, batch_size=self._size)
        self._begin_epoch(start, 0)
        self.mix = None
        if rows and (len(config.data.train_weights) > 1 or config.data.skip_solved):
            self.mix = Mix(config.data, rows, files)
        self._record_mix()

    @property
    def total_steps(self) -> int:
        trainer = self._config.trainer
        at = self.position
        if not at.rows:  # A user's own loop brings its data.
            return trainer.total_training_steps or 0
        steps = at.step_offset + trainer.total_epochs * self._batches_in(at.rows)
        return min(steps, trainer.total_training_steps or steps)

    @property
    def shares(self) -> list[str]:
        """A line about each weighted file."""
        return describe_shares(self._config.data, self.mix.sizes) if self.mix else []

    def _batches_in(self, rows: int) -> int:
        return rows // self._size if self._drops_last else -(-rows // self._size)

    def draw(self) -> np.ndarray:
        """Return the next batch's prompt indices, or an empty array after the last epoch.

        RL drops an incomplete batch at the end of an epoch, and SFT trains on it.
        """
        if not self._batches_in(self.position.rows - self.position.drawn):
            if self.position.epoch + 1 >= self._config.trainer.total_epochs:
                return self._order[:0]
            self._begin_epoch(self.position, self.position.epoch + 1)
        start = self.position.drawn
        batch = self._order[start : start + self._size]
        self.position = self.position.model_copy(update={"drawn": start + len(batch)})
        if self.mix:
            batch = self.mix.draw(len(batch))
            self._record_mix()
        return batch

    def note_solved(self, solved: Mapping[int, bool]) -> None:
        """Record, by their indices, whether these prompts' latest groups were all right."""
        if self.mix and solved:
            self.mix.note(solved)
            self._record_mix()

    def _record_mix(self) -> None:
        state = self.mix.state() if self.mix else None
        self.position = self.position.model_copy(update={"mix": state})

    def resume(self, saved: Position, step: int, pending: int = 0) -> bool:
        """Restore a checkpoint's data position, and return whether the prompts are unchanged.

        `step` steps are finished, and `pending` prompts were drawn but not yet trained on. If the
        prompts have changed, the run starts at their beginning. A change of the prompts, the batch
        size or the shuffling is logged as a warning.
        """
        now, trainer = self.position, self._config.trainer
        if new_data := saved.rows != now.rows or saved.crc32 not in (None, now.crc32):
            self._move_to(now.model_copy(update={"step_offset": step}))
            log.warning(
                f"data.train_files gives other prompts than the checkpoint was trained on "
                f"({now.rows}, not those {saved.rows}): the run starts at their beginning, for "
                f"trainer.total_epochs={trainer.total_epochs} passes"
            )
        else:
            self._resume_on_the_same_data(saved, step + pending // self._size)
        if step >= self.total_steps:
            key = "total_epochs"
            if step >= (trainer.total_training_steps or step + 1):
                key = "total_training_steps"
            limit = f"step {step} already reaches trainer.{key}={getattr(trainer, key)}"
            if new_data:
                raise InputError(f"data.train_files has new prompts, but {limit}; raise that")
            log.warning(f"nothing is left to train, as {limit}")
        return not new_data

    def _resume_on_the_same_data(self, saved: Position, batches: int) -> None:
        now = self.position
        known = saved.model_dump(exclude_none=True, exclude={"mix"})
        at = now.model_copy(update=known | {"batch_size": self._size})
        if resized := saved.batch_size not in (None, self._size):
            log.warning(
                f"data.{self._size_key} was {saved.batch_size} and is now {self._size}: the run "
                f"goes on after prompt {at.drawn} of epoch {at.epoch}, in batches of the new size"
            )
        if resized or not self._replaces_groups:  # else a step may have drawn several batches
            whole = self._batches_in(at.rows)
            left = self._batches_in(at.rows - at.drawn)
            at.step_offset = batches - (at.epoch + 1) * whole + left
        if at.shuffle != now.shuffle or (at.shuffle and at.seed != now.seed):
            log.warning(
                "data.seed or data.shuffle has changed: this epoch is finished in its old order, "
                "so that no prompt is repeated or left out, and the next takes the new one"
            )
        self._move_to(at)
        self._resume_mix(saved.mix)

    def _resume_mix(self, saved: MixState | None) -> None:
        at = self.position
        if self.mix:
            seed = at.seed if at.shuffle else None
            plain = Cursor(rows=at.rows, passes=at.epoch, seen=at.drawn, seed=seed)
            self.mix.resume(saved or MixState(weights=[], cursors=[plain]))
            self._record_mix()
        elif saved:
            log.warning(
                "data.train_weights and data.skip_solved are no longer set: the rest of this epoch "
                "is in the plain order, so some prompts may come again, and others not"
            )

    def _begin_epoch(self, position: Position, epoch: int) -> None:
        data = self._config.data
        fresh = {"epoch": epoch, "drawn": 0, "shuffle": data.shuffle, "seed": data.seed}
        self._move_to(position.model_copy(update=fresh))

    def _move_to(self, position: Position) -> None:
        self.position, self._order = position, np.arange(position.rows)
        if position.shuffle:
            np.random.default_rng([position.seed or 0, position.epoch]).shuffle(self._order)
