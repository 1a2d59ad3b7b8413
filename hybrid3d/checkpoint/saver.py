"""Write a checkpoint, possibly in the background. It gets its final name only when complete."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError
from torch import Tensor

from hybrid3d.checkpoint import format as checkpoint
from hybrid3d.checkpoint import rollouts
from hybrid3d.checkpoint.base_files import BaseFiles
from hybrid3d.errors import RunError
from hybrid3d.job.role import Role
from hybrid3d.models.hf_config import read_json
from hybrid3d.models.pieces import Region
from hybrid3d.parallel_state.world import World
from hybrid3d.runs.folder import CONFIG
from hybrid3d.runs.pruning import prune

log = logging.getLogger(__name__)

DISK_ERRORS = OSError, SafetensorError


class Saveable(Protocol):
    role: Role
    optimizer: Any

    def state(self) -> Iterable[tuple[Region, dict[str, Tensor]]]: ...


class Written(NamedTuple):
    """The tensor slices that one rank wrote, and its files' checksums.

    Both are keyed by checkpoint subfolder (actor, critic, rollouts).
    """

    regions: dict[str, list[Region]]
    checksums: dict[str, dict[str, int]]


class Saver:
    """Saves checkpoints and prunes old ones. All ranks must call each public method together."""

    def __init__(
        self,
        world: World,
        background: bool = False,
        keep: int = 0,
        write_chat: Callable[[Path], None] | None = None,
    ) -> None:
        """`write_chat` puts the run's template and stop tokens into a copy of the actor's files."""
        self._world, self._background, self._keep = world, background, keep
        self._write_chat = write_chat
        self._thread = ThreadPoolExecutor(1, initializer=world.watchdog.follow_this_thread)
        self._writing: Future[Written | str] | None = None
        self._base_files: BaseFiles | None = None

    def prepare(self, roles: Sequence[Role], output: Path) -> BaseFiles:
        """Take what checkpoints need from the models' folders, which no later save reads again."""
        if not self._base_files:
            self._base_files = BaseFiles(roles, output, self._world)
        return self._base_files

    def close(self) -> None:
        """Delete what `prepare` has put into the output folder. This is no collective."""
        if self._base_files:
            self._base_files.close()
        self._base_files = None

    def save(
        self,
        folder: Path,
        engines: Sequence[Saveable],
        run: Mapping[str, Any],
        pending: rollouts.Rollouts | None = None,
        config: str | None = None,
        keep_timed: int = 0,
    ) -> None:
        """Save the engines, with `run` in checkpoint.json and `config` as config.yaml.

        If `keep_timed` is set, only that many of the latest timed saves are kept afterwards.
        """
        self.finish()
        self._pending = pending
        self._config = config
        self._keep_timed = keep_timed
        self._folder, self._partial = folder, folder.with_name(f".{folder.name}.partial")
        self._roles = [engine.role for engine in engines]
        self._base = self.prepare(self._roles, folder.parent)
        models = {engine.role.name: {"updates": engine.optimizer.updates} for engine in engines}
        self._summary = {"format": checkpoint.FORMAT, **run, "models": models}
        self._world.broadcast_from_rank0(lambda: shutil.rmtree(self._partial, ignore_errors=True))
        copies = (
            (engine.role.name, kind, _host_copy(engine, kind))
            for engine in engines
            for kind in checkpoint.KINDS
        )
        if self._background:
            self._writing = self._thread.submit(self._write, list(copies))
        else:  # The generator copies one kind of tensor at a time, which bounds the host memory.
            with self._world.watchdog.watching_activity("save_checkpoint"):
                self._publish(self._write(copies))

    def finish(self, wait: bool = True) -> None:
        """Complete a background save. Without `wait`, do so only if all ranks have written."""
        if self._writing and (wait or self._world.minimum(self._writing.done())):
            writing, self._writing = self._writing, None
            with self._world.watchdog.watching_activity("save_checkpoint"):
                self._publish(writing.result())

    def _write(self, copies: Iterable[tuple[str, str, dict[Region, Tensor]]]) -> Written | str:
        written, rank = Written({}, {}), self._world.rank
        try:
            for model, kind, pieces in copies:
                path = checkpoint.write_pieces(self._partial / model, kind, rank, pieces)
                written.regions[model] = list(pieces)
                written.checksums.setdefault(model, {})[path.name] = checkpoint.checksum(path)
                pieces.clear()
            for path in self._base.write_untrained(self._partial / "actor"):
                written.checksums["actor"][path.name] = checkpoint.checksum(path)
            if self._pending:
                name = rollouts.FOLDER
                written.checksums[name] = self._pending.write(self._partial / name, rank)
        except DISK_ERRORS as error:
            return f"rank {rank}: {error}"
        return written

    def _publish(self, own: Written | str) -> None:
        everyone = self._world.gather(own)

        def complete() -> str | None:
            written = [each for each in everyone if isinstance(each, Written)]
            problem = next((each for each in everyone if isinstance(each, str)), None)
            try:
                if not problem:
                    self._write_metadata_and_rename(written)
            except DISK_ERRORS as error:
                problem = str(error)
            shutil.rmtree(self._partial, ignore_errors=True)
            if not problem:
                self._prune()
            return problem

        if problem := self._world.broadcast_from_rank0(complete):
            raise RunError(f"cannot save {self._folder} ({problem}); earlier checkpoints are whole")
        log.info(f"saved {self._folder}")

    def _prune(self) -> None:
        try:
            if self._keep:
                prune(self._folder.parent, self._keep)
            if self._keep_timed:
                prune(self._folder.parent, self._keep_timed, only_timed=True)
        except OSError as error:
            log.warning(f"cannot remove an old checkpoint: {error}")

    def _write_metadata_and_rename(self, written: list[Written]) -> None:
        for role in self._roles:
            own = self._partial / role.name
            sums = _checksums_in(role.name, written)
            if unseen := next((name for name in sums if not (own / name).exists()), None):
                raise OSError(f"rank 0 cannot see {unseen}: all nodes must share the folder")
            pieces = [each.regions[role.name] for each in written]
            self._base.write_side_files(role.name, own / "huggingface")
            if read_json(path := own / "huggingface/config.json") != role.model.config:
                path.write_text(json.dumps(role.model.config, indent=2))  # It has overrides.
            if self._write_chat and role.name == "actor":
                self._write_chat(own / "huggingface")
            for path in filter(Path.is_file, (own / "huggingface").rglob("*")):
                sums[str(path.relative_to(own))] = checkpoint.checksum(path)
            (own / "index.json").write_text(json.dumps({"pieces": pieces, "crc32": sums}))
        if self._pending:
            sums = _checksums_in(rollouts.FOLDER, written)
            files = {"groups": len(self._pending.groups), "crc32": sums}
            self._summary |= {"format": checkpoint.WITH_ROLLOUTS, "rollouts": files}
        if self._summary.get("lora"):
            self._summary["format"] = checkpoint.WITH_LORA
        if any(role.model.lora and role.model.lora.adapts_experts for role in self._roles):
            self._summary["format"] = checkpoint.WITH_TOWER_OR_EXPERTS
        if any(role.name == "actor" and role.trains_tower for role in self._roles):
            self._summary |= {"format": checkpoint.WITH_TOWER_OR_EXPERTS, "tower": True}
        if self._config:
            (self._partial / CONFIG).write_text(self._config, "utf-8")
        (self._partial / "checkpoint.json").write_text(json.dumps(self._summary, indent=2))
        for path in [*self._partial.rglob("*"), self._partial]:
            if path.suffix != ".safetensors":  # Each rank has already flushed its tensors.
                checkpoint.flush(path)
        os.rename(self._partial, self._folder)
        checkpoint.flush(self._folder.parent)


def _checksums_in(folder: str, written: list[Written]) -> dict[str, int]:
    return {name: crc32 for each in written for name, crc32 in each.checksums[folder].items()}


def _host_copy(engine: Saveable, kind: str) -> dict[Region, Tensor]:
    return {
        region: tensors[kind].to("cpu", torch.float32, copy=True).view(region.rows, -1)
        for region, tensors in engine.state()
    }
