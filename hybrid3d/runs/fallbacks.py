"""What a run gives up after a fault, so that it can go on. Each kind is bounded and remembered.

The n-th fault of a kind is the file `fallbacks/KIND.n`, which says what happened; an empty one
is no fault. Any rank can write it alone, and ranks that meet one fault write one file.
"""

import faulthandler
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter

from hybrid3d.config import Config
from hybrid3d.config.spellings import ROLE_KEYS
from hybrid3d.errors import RunError
from hybrid3d.runs.folder import is_restart, root

BUDGET_CUT = 0.8
# Each kind's limit, and what it changes.
KINDS = {
    "out_of_memory": (8, "micro-batches are cut by 20% for each, and prefetch is off"),
    "logprob_mismatch": (1, "generation runs at the training TP"),
    "failed_collective": (3, "NCCL_ALGO is Ring, unless it is set"),
    "skipped_update": (None, ""),
}


class Fallbacks:
    def __init__(self, config: Config) -> None:
        self._folder, self._since = root(config.trainer) / "fallbacks", time.time()
        self.remembered = config.trainer.resume_mode == "auto" or is_restart(config.trainer)
        self.counts = dict.fromkeys(KINDS, 0)
        for path in self._folder.glob("*.*") if self.remembered else ():
            if path.stem in KINDS and path.stat().st_size:
                self.counts[path.stem] += 1

    @property
    def budget_scale(self) -> float:
        return BUDGET_CUT ** self.counts["out_of_memory"]

    def apply(self, config: Config) -> None:
        """Change the settings that are read once, at the start."""
        for key in ROLE_KEYS.values() if self.counts["out_of_memory"] else ():
            attrgetter(key)(config).fsdp_config.fill("forward_prefetch", False)
        if self.counts["logprob_mismatch"]:
            tp = config.actor.megatron.tensor_model_parallel_size
            config.rollout.fill("tensor_model_parallel_size", tp)
            config.rollout.fill("expert_parallel_size", 1)

    def notices(self) -> list[str]:
        return [
            f"after {count} x {kind}, {KINDS[kind][1]}; to undo it, delete {self._folder}/{kind}.*"
            for kind, count in self.counts.items()
            if count and KINDS[kind][1]
        ]

    def record(self, kind: str, fault: str) -> str:
        """Returns the fault and its consequence, in words. Raises at the kind's limit."""
        limit, change = KINDS[kind]
        if limit and self.counts[kind] >= limit:
            raise RunError(f"{fault}, and {limit} fallbacks have not helped", on_all_ranks=False)
        self.counts[kind] += 1
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / f"{kind}.{self.counts[kind]}").open("a") as file:
            print(fault, file=file)
        return f"{fault}; from now on, {change}" if change else fault

    @contextmanager
    def catching_aborts(self) -> Iterator[None]:
        """NCCL aborts the process when a link fails, and no Python runs after that. So the next
        fault's file is held open, empty, for the stacks that are dumped on an abort."""
        count, (limit, _) = self.counts["failed_collective"], KINDS["failed_collective"]
        if count > (limit or 0):
            raise RunError(f"{count} collectives have failed: see {self._folder}, and empty it")
        self._folder.mkdir(exist_ok=True)
        with (self._folder / f"failed_collective.{count + 1}").open("a") as file:
            faulthandler.enable(file)
            try:
                yield
            finally:
                faulthandler.enable(sys.__stderr__ or 2)

    def metrics(self) -> dict[str, float]:
        return {f"fallback/{kind}": count for kind, count in self.counts.items()}

    # One rank's failure breaks the others' collectives, which is no fault of the network.

    def note_own_failure(self) -> None:
        with suppress(OSError):
            (self._folder.parent / ".failed").touch()

    def another_rank_failed(self) -> bool:
        with suppress(OSError):
            return (self._folder.parent / ".failed").stat().st_mtime > self._since
        return False
