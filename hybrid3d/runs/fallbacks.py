"""What a run gives up after a fault, so that it can go on. Each kind is bounded and remembered.

The n-th fault of a kind is the file `fallbacks/KIND.n`, which says what happened. Any rank can
write it alone, and ranks that meet the same fault write the same file.
"""

import os
import time
from contextlib import suppress

from hybrid3d.config import Config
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
        self.counts = {
            kind: len([*self._folder.glob(f"{kind}.*")]) * self.remembered for kind in KINDS
        }

    @property
    def budget_scale(self) -> float:
        return BUDGET_CUT ** self.counts["out_of_memory"]

    def apply(self, config: Config) -> None:
        """Change the settings that are read once, at the start."""
        roles = (
            config.actor,
            config.actor_rollout_ref.ref,
            config.critic,
            config.reward.reward_model,
        )
        for section in roles if self.counts["out_of_memory"] else ():
            section.fsdp_config.fill("forward_prefetch", False)
        if self.counts["logprob_mismatch"]:
            tp = config.actor.megatron.tensor_model_parallel_size
            config.rollout.fill("tensor_model_parallel_size", tp)
            config.rollout.fill("expert_parallel_size", 1)
        if self.counts["failed_collective"]:
            os.environ.setdefault("NCCL_ALGO", "Ring")

    def notices(self) -> list[str]:
        return [
            f"after {count} x {kind}, {KINDS[kind][1]}; to undo it, delete {self._folder}/{kind}.*"
            for kind, count in self.counts.items()
            if count and KINDS[kind][1]
        ]

    def record(self, kind: str, fault: str) -> str:
        """Returns the fault and its consequence, in words. Raises at the kind's limit."""
        limit, change = KINDS[kind]
        if self.counts[kind] == limit:
            raise RunError(f"{fault}, and {limit} fallbacks have not helped", on_all_ranks=False)
        self.counts[kind] += 1
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / f"{kind}.{self.counts[kind]}").write_text(fault + "\n")
        return f"{fault}; from now on, {change}" if change else fault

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
