"""The checkpoint format: pieces of weights and moments under Hugging Face names, in safetensors.

docs/checkpoints.md describes it. A change to it needs a new FORMAT, and a reader for the old one.
"""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file
from torch import Tensor

from hybrid3d.errors import InputError
from hybrid3d.models.families import read_json
from hybrid3d.models.files import TensorFiles
from hybrid3d.models.hub import SIDE_FILES
from hybrid3d.models.pieces import Region
from hybrid3d.models.role import Role
from hybrid3d.parallel_state.world import World

FORMAT = 1
KINDS = "weight", "exp_avg", "exp_avg_sq"


class Saveable(Protocol):
    role: Role
    optimizer: Any

    def state(self) -> Iterable[tuple[Region, dict[str, Tensor]]]: ...


def _key(region: Region) -> str:
    return f"{region.name}[{region.top}:{region.bottom},{region.left}:{region.right}]"


def _file(kind: str, rank: int) -> str:
    return f"{kind}-{rank:05}.safetensors"


def save_checkpoint(
    folder: Path,
    engines: Iterable[Saveable],
    run: Mapping[str, Any],
    world: World,
    chat_template: str | None = None,
) -> None:
    """A collective. `folder` appears under its name only when it is complete."""
    partial = folder.with_name(f".{folder.name}.partial")
    world.from_first(lambda: shutil.rmtree(partial, ignore_errors=True))
    models = {}
    for engine in engines:
        own = partial / engine.role.name
        regions = world.gather(_write_pieces(own, engine, world.rank))
        models[engine.role.name] = {"updates": engine.optimizer.updates}
        if world.rank == 0:
            (own / "index.json").write_text(json.dumps({"pieces": regions}))
            copy_side_files(engine.role.folder, own / "huggingface")
            if chat_template and engine.role.name == "actor":
                (own / "huggingface/chat_template.jinja").write_text(chat_template, "utf-8")

    def publish() -> None:
        summary = {"format": FORMAT, **run, "models": models}
        (partial / "checkpoint.json").write_text(json.dumps(summary, indent=2))
        partial.rename(folder)

    world.from_first(publish)


def _write_pieces(folder: Path, engine: Saveable, rank: int) -> list[Region]:
    folder.mkdir(parents=True, exist_ok=True)
    regions = []
    for kind in KINDS:  # one at a time, to bound the host memory
        pieces = {
            region: tensors[kind]
            .to("cpu", torch.float32, copy=True)
            .view(region.rows, region.columns)
            for region, tensors in engine.state()
        }
        write_tensors({_key(r): tensor for r, tensor in pieces.items()}, folder / _file(kind, rank))
        regions = list(pieces)
    return regions


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read it


def copy_side_files(source: Path, target: Path) -> None:
    """The config, tokenizer and generation settings, as they are."""
    target.mkdir(parents=True, exist_ok=True)
    for path in (path for pattern in SIDE_FILES for path in source.glob(pattern)):
        if not path.name.endswith(".index.json"):
            shutil.copyfile(path, target / path.name)


def read_summary(folder: Path) -> dict[str, Any]:
    if not (folder / "checkpoint.json").is_file():
        raise InputError(f"{folder} is not a checkpoint: expected a global_step_N folder")
    summary = read_json(folder / "checkpoint.json")
    if (found := summary.get("format")) != FORMAT:
        raise InputError(f"{folder} has checkpoint format {found}; this release reads {FORMAT}")
    return summary


def checkpoint_files(folder: Path, role: str = "actor", kind: str = "weight") -> TensorFiles:
    read_summary(folder)
    index = folder / role / "index.json"
    try:
        stored = [
            (Region(*entry), _file(kind, rank), _key(Region(*entry)))
            for rank, entries in enumerate(read_json(index)["pieces"])
            for entry in entries
        ]
    except (KeyError, TypeError) as error:
        raise InputError(f"{index} is damaged: {error!r}") from error
    return TensorFiles(folder / role, stored)
