"""Decides when a run saves, and checks that the disk has room for that."""

import logging
import shutil
import time
from collections.abc import Iterable
from math import inf, prod
from typing import NamedTuple

from hybrid3d.checkpoint.format import KINDS
from hybrid3d.config.schema import Trainer
from hybrid3d.errors import InputError
from hybrid3d.job.role import Role
from hybrid3d.parallel_state.cluster import GIB
from hybrid3d.runs.folder import root
from hybrid3d.runs.pruning import expendable

log = logging.getLogger(__name__)

INTERVAL_S = 30 * 60  # between the saves of a run without trainer.save_freq
TIMED_SAVES_KEPT = 2


class Save(NamedTuple):
    """Describes a save that is due."""

    timed: bool = False  # The clock has asked for it, so a later one may replace it.
    keep_timed: int = 0  # Afterwards, only this many timed saves are kept; 0 keeps all.


def state_bytes(roles: Iterable[Role]) -> int:
    """Return the size of these models' trained weights and their Adam moments in a checkpoint."""
    parameters = 0
    for role in roles:
        frozen = role.model.base.shapes() if role.model.lora else {}
        shapes = role.saved_model.shapes()
        parameters += sum(prod(shapes[name]) for name in shapes if name not in frozen)
    return parameters * len(KINDS) * 4


class SaveSchedule:
    """Follows `trainer.save_freq`, or else the clock. `size` is that of a checkpoint, in bytes.

    Clocks and views of the disk differ between ranks, so rank 0 decides for all.
    """

    def __init__(self, trainer: Trainer, size: int) -> None:
        self._every = trainer.save_freq
        self._keep = trainer.max_actor_ckpt_to_keep
        self._folder = root(trainer)
        self._size = size
        self._last_timed = time.monotonic()

    def check_room(self, step: int, total_steps: int) -> None:
        """Refuse a run that could not save once, and warn if not all of its saves will fit."""
        if step >= total_steps or (self._every is not None and self._every < 1):
            return
        free = self._free_bytes()
        sizes = (
            f"{self._folder} has {free / GIB:.3g} GiB free, and a checkpoint takes "
            f"{self._size / GIB:.3g} GiB"
        )
        if free < self._size:
            raise InputError(
                f"trainer.default_local_dir: {sizes}; make room, or name a folder on another disk. "
                "`hybrid3d train` also runs without saving, under trainer.save_freq=-1"
            )
        saves = -(-total_steps // self._every) - step // self._every if self._every else 1
        if self._keep:
            saves = min(saves, self._keep + 2)  # The best is kept too, and a new one is written.
        if free < saves * self._size:
            log.warning(
                f"{sizes}, so the {saves} that this run may hold at once will not fit; see "
                "trainer.max_actor_ckpt_to_keep"
            )

    def due(self, step: int, last: bool) -> Save | None:
        """Return the save that is due after this step, or None."""
        if self._every is not None:
            return Save() if self._every > 0 and (last or step % self._every == 0) else None
        if last:
            return Save()
        if time.monotonic() - self._last_timed < INTERVAL_S:
            return None
        self._last_timed = time.monotonic()
        return self._timed_save()

    def _timed_save(self) -> Save | None:
        """Return a timed save that leaves room for the run's last save, or None if none would."""
        free = self._free_bytes()
        if self._keep is None:
            roomy = Save(timed=True, keep_timed=TIMED_SAVES_KEPT)
            tight = Save(timed=True, keep_timed=1)
            replaced = expendable(self._folder, 0, only_timed=True)
        else:
            roomy = tight = Save(timed=True)
            replaced = expendable(self._folder, self._keep - 1) if self._keep else []
        if free >= 2 * self._size:
            return roomy
        if free >= self._size and replaced:
            return tight
        log.warning(f"a timed save is left out, to leave room for the last one in {self._folder}")
        return None

    def _free_bytes(self) -> float:
        usage = shutil.disk_usage(self._folder)
        return usage.free if usage.total else inf  # Some mounted object stores report no size.
