"""The checkpoint format: slices of weights and Adam moments in safetensors, by Hugging Face name.

docs/checkpoints.md has the details. A change that an older release would misread needs a new
FORMAT, and a reader for the old one.
"""

import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError
from safetensors.torch import save_file
from torch import Tensor

from hybrid3d.data.order import Position
from hybrid3d.errors import InputError
from hybrid3d.models.hf_config import read_json
from hybrid3d.models.hub import NAMED_TEMPLATES, SIDE_FILES
from hybrid3d.models.lora import LoraConfig
from hybrid3d.models.pieces import Region
from hybrid3d.models.tensor_files import TensorFiles

FORMAT, WITH_ROLLOUTS = 1, 2  # the second has a folder of pending groups, and is otherwise alike
WITH_LORA = 3  # Its actor has only adapters. It may have pending groups too.
# Its actor's vision tower was trained, or its routed experts have adapters. It is otherwise alike.
WITH_TOWER_OR_EXPERTS = 4
KINDS = "weight", "exp_avg", "exp_avg_sq"
UNTRAINED = "untrained-"  # begins the names of the files of tensors that pass through to an export


class RolloutFiles(BaseModel):
    groups: NonNegativeInt
    crc32: dict[str, int]  # of each file in rollouts/


class Adapters(BaseModel):
    """This describes the actor's LoRA adapters, and identifies the frozen model under them."""

    rank: PositiveInt
    alpha: float
    targets: list[str]
    fused: bool
    doubled: bool = False
    base: str  # an absolute path, or an id on the Hub
    base_crc32: int

    @property
    def config(self) -> LoraConfig:
        return LoraConfig(self.rank, self.alpha, frozenset(self.targets), self.fused, self.doubled)


class Origin(BaseModel):
    """This says what a run began with. Runs that differ in it are different experiments."""

    command: str  # train, sft, dpo or rm
    weights: dict[str, int]  # a checksum of each trained model's starting weights


class Summary(BaseModel):
    """This is the schema of checkpoint.json."""

    step: NonNegativeInt
    dtype: Literal["bfloat16", "float32"]
    model_path: str | None = None
    data: Position
    kl_coefficient: float
    schedule_steps: dict[str, NonNegativeInt]
    models: dict[str, dict[Literal["updates"], NonNegativeInt]]
    rollouts: RolloutFiles | None = None
    lora: Adapters | None = None
    tower: bool = False  # The vision tower, or adapters on it, are among the actor's weights.
    origin: Origin | None = None
    inputs: dict[str, int] = {}  # checksums of the reward's code, the truths and the template
    timed: bool = False
    state: dict[str, Any] = {}  # what a user's own loop keeps in `Session.state`


def _key(region: Region) -> str:
    return f"{region.name}[{region.top}:{region.bottom},{region.left}:{region.right}]"


def _file(kind: str, rank: int) -> str:
    return f"{kind}-{rank:05}.safetensors"


def write_pieces(folder: Path, kind: str, rank: int, pieces: Mapping[Region, Tensor]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors({_key(r): tensor for r, tensor in pieces.items()}, folder / _file(kind, rank))
    flush(folder / _file(kind, rank))
    return folder / _file(kind, rank)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            value = zlib.crc32(chunk, value)
    return value


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read it.


def read_side_files(folder: Path) -> dict[Path, bytes]:
    """Return a model's config, tokenizer and generation settings, by their paths in its folder."""
    paths = [path for pattern in SIDE_FILES for path in folder.glob(pattern)]
    paths += (folder / NAMED_TEMPLATES).rglob("*")
    wanted = (path for path in paths if path.is_file() and not path.name.endswith(".index.json"))
    return {path.relative_to(folder): path.read_bytes() for path in wanted}


def write_side_files(files: Mapping[Path, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def copy_side_files(source: Path, target: Path) -> None:
    """Copy a model's config, tokenizer and generation settings unchanged."""
    write_side_files(read_side_files(source), target)


def read_summary(folder: Path) -> Summary:
    if not (folder / "checkpoint.json").is_file():
        raise InputError(f"{folder} is not a checkpoint: expected a global_step_N folder")
    summary = read_json(folder / "checkpoint.json")
    found = summary.get("format")
    if found not in (FORMAT, WITH_ROLLOUTS, WITH_LORA, WITH_TOWER_OR_EXPERTS):
        raise InputError(f"{folder} has checkpoint format {found}; this release reads 1 to 4")
    key = {WITH_ROLLOUTS: "rollouts", WITH_LORA: "lora"}.get(found)
    if key and not summary.get(key):
        raise InputError(f"{folder}/checkpoint.json is damaged: format {found} needs `{key}`")
    run = _validated(summary, folder)
    adapts_experts = run.lora and run.lora.config.adapts_experts
    if found == WITH_TOWER_OR_EXPERTS and not (run.tower or adapts_experts):
        raise InputError(
            f"{folder}/checkpoint.json is damaged: format 4 needs `tower`, or adapters on experts"
        )
    return run


def _validated(summary: dict[str, Any], folder: Path) -> Summary:
    try:
        return Summary.model_validate(summary)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise InputError(f"{folder}/checkpoint.json is damaged: {key}: {first['msg']}") from None


def find_damage(
    folder: Path, role: str, kinds: Sequence[str] = KINDS, share: slice = slice(None)
) -> str | None:
    """Return a message about a role's first missing or corrupt checkpoint file, or None.

    Several ranks can divide the work, each checking the slice `share` of the files.
    """
    index = read_json(folder / role / "index.json")
    names = [_file(kind, rank) for kind in kinds for rank in range(len(index.get("pieces", [])))]
    sums = index.get("crc32", {})
    names += [name for name in sums if name.startswith(("huggingface/", UNTRAINED))]
    return damage_in(folder / role, {name: sums.get(name) for name in names[share]})


def damage_in(folder: Path, checksums: Mapping[str, int | None]) -> str | None:
    """Return a message about the first listed file that is missing or corrupt, or None."""
    for name, expected in checksums.items():
        if not (path := folder / name).is_file():
            return f"{path} is missing"
        if checksum(path) != expected:
            return f"{path} is damaged: it does not have the checksum that it was saved with"
    return None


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
