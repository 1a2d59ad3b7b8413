"""Keeps what each checkpoint copies from the models' folders, which may go away during a run."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError

from hybrid3d.checkpoint.format import flush, read_side_files, write_side_files
from hybrid3d.checkpoint.untrained import write_untrained
from hybrid3d.errors import InputError
from hybrid3d.job.role import Role
from hybrid3d.parallel_state.world import World

FOLDER = ".untrained"  # in the output folder


class BaseFiles:
    """The trained models' configs and tokenizers, and the actor's untrained tensors.

    Rank 0 holds the former in memory. The latter can be large, so each rank copies its share of
    them into the output folder. Creating this is a collective.
    """

    def __init__(self, roles: Sequence[Role], output: Path, world: World) -> None:
        self._folder = output / FOLDER
        self._is_first_rank = world.rank == 0
        self._side_files: dict[str, dict[Path, bytes]] = {}
        self._untrained: list[Path] = []
        world.broadcast_from_rank0(self._empty_the_folder)
        problem = ""
        try:
            for role in roles:
                self._read(role, world)
        except (OSError, SafetensorError) as error:
            problem = f"cannot copy the model's files into {self._folder}: {error}"
        if problem := max(world.gather(problem)):
            raise InputError(problem)
        own = sum(path.stat().st_size for path in self._untrained)
        own += sum(len(data) for files in self._side_files.values() for data in files.values())
        self.size = sum(world.gather(own))  # in bytes
        if not any(world.gather(bool(self._untrained))):
            self.close()

    def _empty_the_folder(self) -> None:
        self.close()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make {self._folder}: {error.strerror}") from error

    def _read(self, role: Role, world: World) -> None:
        if self._is_first_rank:
            self._side_files[role.name] = read_side_files(role.folder)
        if role.name == "actor" and not role.model.lora:
            self._folder.mkdir(exist_ok=True)  # A network file system may not show it yet.
            share = slice(world.rank, None, world.size)
            model = role.saved_model
            self._untrained = list(write_untrained(role.folder, model, self._folder, share))

    def write_side_files(self, role: str, target: Path) -> None:
        """Write a model's config and tokenizer. Only rank 0 may call this."""
        write_side_files(self._side_files[role], target)

    def write_untrained(self, target: Path) -> Iterator[Path]:
        """Write this rank's share of the untrained tensors, and yield each file."""
        for path in self._untrained:
            flush(shutil.copyfile(path, target / path.name))
            yield target / path.name

    def close(self) -> None:
        """Delete the copies in the output folder."""
        if self._is_first_rank:
            shutil.rmtree(self._folder, ignore_errors=True)
