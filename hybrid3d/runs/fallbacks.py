"""After a fault, a run falls back to safer settings. Each kind of fault has a limit.

Faults are remembered across restarts. The n-th fault of a kind is the file `fallbacks/KIND.n`,
which says what happened; an empty file does not count. Any rank can write it without the others,
and ranks that hit the same fault write the same file.
"""

import faulthandler
import json
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from hybrid3d.config import Config
from hybrid3d.config.keys import ROLE_KEYS, ROLLOUT
from hybrid3d.config.schema import Parallel
from hybrid3d.errors import RunError
from hybrid3d.runs.folder import is_restart, root, unused

if TYPE_CHECKING:
    from hybrid3d.parallel_state.world import World

BUDGET_CUT = 0.8
# This maps each kind of fault to its limit and to a description of its fallback.
KINDS = {
    "out_of_memory": (8, "micro-batches are cut by 20% for each, and prefetch is off"),
    "logprob_mismatch": (1, "generation runs at the training TP"),
    "failed_collective": (3, "vLLM reduces through NCCL, and NCCL_ALGO is Ring unless it is set"),
    "skipped_update": (None, ""),
}
TRANSIENT = "failed_collective", "skipped_update"  # These expire when a checkpoint is saved.
LASTING = "out_of_memory", "logprob_mismatch"  # These expire when the user changes the settings.


def _settings_checksum(config: Config) -> str:
    """Return a checksum of the user's settings that affect memory or the layout."""
    sizes = {"train_batch_size", "max_prompt_length", "max_response_length"}
    keys = dict.fromkeys(["actor_rollout_ref", "critic"], True) | {
        "data": sizes,
        "reward": {"reward_model"},
        "trainer": {"nnodes", "n_gpus_per_node"},
    }
    given = config.model_dump(mode="json", exclude_unset=True, include=keys)
    return str(zlib.crc32(json.dumps(given, sort_keys=True).encode()))


class Fallbacks:
    def __init__(self, config: Config) -> None:
        self._folder = root(config.trainer) / "fallbacks"
        self._since = time.time()
        self._settings = _settings_checksum(config)
        self._abort_file: list[IO[str]] = []
        restart = is_restart(config.trainer)
        remembered = config.trainer.resume_mode == "auto" or restart
        self.counts = dict.fromkeys(KINDS, 0)
        for path in self._folder.glob("*.*") if remembered else ():
            if path.stem in KINDS and path.stat().st_size:
                self.counts[path.stem] += 1
        with suppress(OSError):
            if (self._folder / "settings").read_text() not in ("", self._settings):
                self.counts |= dict.fromkeys(LASTING, 0)
        if self._too_many_failed_collectives() and not restart:  # This is a new job of the user's.
            self.counts["failed_collective"] = 0
        self._expired = dict.fromkeys(KINDS, 0)  # Metrics still count these expired faults.
        self._claimed = False

    def _too_many_failed_collectives(self) -> bool:
        return self.counts["failed_collective"] > (KINDS["failed_collective"][0] or 0)

    def claim(self, folder: Path) -> None:
        """Record further faults under `folder`, which no other job is using."""
        self._folder = folder / "fallbacks"
        self._claimed = True

    def tidy(self) -> None:
        """Move the files of expired faults to `lapsed/`. Only one rank may call this."""
        lapsed = self._folder / "lapsed"
        for path in [*self._folder.glob("*.*")]:
            if self.counts.get(path.stem) == 0 and path.stat().st_size:
                with suppress(OSError):
                    lapsed.mkdir(exist_ok=True)
                    path.rename(unused(lapsed / path.stem))

    def note_saved(self, world: "World") -> None:
        """Reset the counts of failed collectives and skipped updates after a checkpoint save.

        The limit on failed collectives thus applies only to restarts that make no progress. Every
        rank must call this.
        """
        for kind in TRANSIENT:
            self._expired[kind] += self.counts[kind]
            self.counts[kind] = 0
        world.broadcast_from_rank0(self.tidy)
        if self._abort_file:
            self._open_abort_file()

    @property
    def budget_scale(self) -> float:
        return BUDGET_CUT ** self.counts["out_of_memory"]

    def settings(self, actor: Parallel) -> dict[str, Any]:
        """Return, by key, the values that the fallbacks give to settings read only at startup."""
        values: dict[str, Any] = {}
        if self.counts["out_of_memory"]:
            for key in ROLE_KEYS.values():
                values[f"{key}.fsdp_config.forward_prefetch"] = False
        if self.counts["logprob_mismatch"]:
            values[f"{ROLLOUT}.tensor_model_parallel_size"] = actor.tensor_model_parallel_size
            values[f"{ROLLOUT}.expert_parallel_size"] = 1
        return values

    def notices(self) -> list[str]:
        return [
            f"after {count} x {kind}, {KINDS[kind][1]}; to undo it, delete {self._folder}/{kind}.*"
            for kind, count in self.counts.items()
            if count and KINDS[kind][1]
        ]

    def record(self, kind: str, fault: str) -> str:
        """Record a fault, and return a message that describes it and the fallback now in force.

        Raise a RunError if this kind of fault has already reached its limit.
        """
        limit, change = KINDS[kind]
        exhausted = limit and self.counts[kind] >= limit
        if not exhausted or kind in TRANSIENT:
            self.counts[kind] += 1
            with suppress(OSError):  # A full disk must not hide the fault itself.
                self._folder.mkdir(parents=True, exist_ok=True)
                with (self._folder / f"{kind}.{self.counts[kind]}").open("a") as file:
                    print(fault, file=file)
                (self._folder / "settings").write_text(self._settings)
        if exhausted:
            raise RunError(f"{fault}, and {limit} fallbacks have not helped", on_all_ranks=False)
        return f"{fault}; from now on, {change}" if change else fault

    @contextmanager
    def catching_aborts(self) -> Iterator[None]:
        """Record an abort of the process inside this context as a failed collective.

        NCCL aborts the process when a link fails, and no Python code runs after that. So the next
        `failed_collective.N` file is opened in advance, for faulthandler to dump the stacks into.
        """
        if self._too_many_failed_collectives():
            count = self.counts["failed_collective"]
            raise RunError(
                f"{count} collectives have failed with no save between; see {self._folder}"
            )
        self._open_abort_file()
        try:
            yield
        finally:
            faulthandler.enable(sys.__stderr__ or 2)
            while self._abort_file:
                self._abort_file.pop().close()

    def _open_abort_file(self) -> None:
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"failed_collective.{self.counts['failed_collective'] + 1}"
        self._abort_file.append(path.open("a"))
        faulthandler.enable(self._abort_file[-1])
        if len(self._abort_file) > 1:
            self._abort_file.pop(0).close()

    def metrics(self) -> dict[str, float]:
        return {
            f"fallback/{kind}": count + self._expired[kind] for kind, count in self.counts.items()
        }

    # One rank's failure breaks the others' collectives. These two methods keep that from being
    # counted as a network fault.

    def note_own_failure(self) -> None:
        if not self._claimed:  # The mark would keep the folder's own job from restarting.
            return
        with suppress(OSError):
            (self._folder.parent / ".failed").touch()

    def another_rank_failed(self) -> bool:
        with suppress(OSError):
            return (self._folder.parent / ".failed").stat().st_mtime > self._since
        return False
