"""Opens a model's weights, whether they are Hugging Face's files or a checkpoint's."""

import logging
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from hybrid3d.checkpoint.format import UNTRAINED, Adapters, checkpoint_files, read_summary
from hybrid3d.errors import InputError
from hybrid3d.models.families import read_model_spec
from hybrid3d.models.files import ModelFiles, model_files
from hybrid3d.models.hub import ACTORS_FILES, checkpoint_of, model_folder
from hybrid3d.models.lora import B, can_adapt
from hybrid3d.models.pieces import Region
from hybrid3d.models.spec import SCORE, ModelSpec
from hybrid3d.models.tensor_files import TensorFiles

log = logging.getLogger(__name__)

MAX_LOST = 0.25
SAMPLED_BLOCKS = 4  # of rows, in each tensor
SAMPLED_BLOCK_SIZE = 2**14  # in elements, unless one row has more


class MergedFiles(TensorFiles):
    """Reads a base model's tensors with the product of their adapters added, in fp32.

    A reward model's head has been trained whole, and lies with the adapters.
    """

    def __init__(self, base: TensorFiles, adapters: TensorFiles, model: ModelSpec) -> None:
        assert model.lora
        super().__init__(base.folder, [])
        self.base, self.adapters, self.lora = base, adapters, model.lora
        self._warned = False
        self._names_of_a: dict[str, str] = {}
        self._ranks: dict[str, int] = {}
        for weight in filter(can_adapt, model.base.weights()):
            names = model.lora.names_of_a(weight)
            self._names_of_a |= names
            self._ranks |= dict.fromkeys(names, model.lora.rank_of(weight))

    def has(self, region: Region) -> bool:
        return (self.adapters if region.name == SCORE else self.base).has(region)

    def read_into(self, region: Region, out: Tensor) -> None:
        if region.name == SCORE:
            return self.adapters.read_into(region, out)
        if (module := region.name.removesuffix(".weight")) not in self._names_of_a:
            return self.base.read_into(region, out)
        rank = self._ranks[module]
        a = read(self.adapters, region._replace(name=self._names_of_a[module], top=0, bottom=rank))
        b = read(self.adapters, region._replace(name=f"{module}{B}.weight", left=0, right=rank))
        change = b @ a * self.lora.scale
        merged = read(self.base, region) + change
        out.view(merged.shape).copy_(merged)
        if not self._warned and (merged.to(out.dtype) - merged).norm() > MAX_LOST * change.norm():
            self._warned = True
            log.warning(
                f"rounding to {out.dtype} alters over {MAX_LOST:.0%} of what the adapters add to "
                f"{module}; their PEFT folder keeps all of it"
            )

    def close(self) -> None:
        self.base.close()
        self.adapters.close()


class _WithFrozenTower(TensorFiles):
    """Reads a checkpoint's weights, and a vision tower that has only passed through it."""

    def __init__(self, trained: TensorFiles, untrained: TensorFiles) -> None:
        super().__init__(trained.folder, [])
        self._trained = trained
        self._untrained = untrained

    def has(self, region: Region) -> bool:
        return self._trained.has(region) or self._untrained.has(region)

    def read_into(self, region: Region, out: Tensor) -> None:
        source = self._untrained if self._untrained.has(region) else self._trained
        source.read_into(region, out)

    def close(self) -> None:
        self._trained.close()
        self._untrained.close()


def untrained_files(checkpoint: Path, model: ModelSpec) -> ModelFiles:
    """Open the tensors that pass through a checkpoint."""
    folder = checkpoint / "actor"
    return ModelFiles(folder, model, sorted(path.name for path in folder.glob(f"{UNTRAINED}*")))


def read(files: TensorFiles, region: Region) -> Tensor:
    """Return a slice of a tensor as a matrix in fp32."""
    files.read_into(region, values := torch.empty(region.rows, region.columns))
    return values


def open_weights(folder: Path, model: ModelSpec, optional: Iterable[str] = ()) -> TensorFiles:
    """Open the weights of the model whose config.json is in `folder`, and check them against it.

    Only the tensors named in `optional` may be missing. A checkpoint's adapters are merged.
    """
    if not (checkpoint := checkpoint_of(folder)):
        return model_files(folder, model.base, optional)
    saved = saved_model(checkpoint)
    if saved.head == "reward" and model.head == "tokens":
        raise InputError(f"{checkpoint} is a reward model, and no language model")
    if (
        read_model_spec(folder, model.head).with_tower(model.loads_tower).shapes()
        != model.base.shapes()
    ):
        raise InputError(f"{checkpoint}: override_config changes the shapes of its tensors")
    files = checkpoint_files(checkpoint)
    if lora := read_summary(checkpoint).lora:
        files = merged(checkpoint, saved.with_tower(model.loads_tower), lora)
    elif model.tower and not saved.tower:
        files = _WithFrozenTower(files, untrained_files(checkpoint, model.base))
    for name, shape in model.base.shapes().items():
        if name not in optional and not files.has(Region.whole(name, shape)):
            raise InputError(f"{checkpoint}: {name} is missing")
    return files


def saved_model(checkpoint: Path) -> ModelSpec:
    """Return the architecture of a checkpoint's actor, without any adapters."""
    summary = read_summary(checkpoint)
    is_reward_model = summary.origin is not None and summary.origin.command == "rm"
    model = read_model_spec(checkpoint / ACTORS_FILES, "reward" if is_reward_model else "tokens")
    return model.with_tower(summary.tower)


def merged(checkpoint: Path, model: ModelSpec, lora: Adapters) -> MergedFiles:
    """Open a LoRA checkpoint's base with its adapters, if that is still the base that it had."""
    base = open_base(checkpoint, model, lora)
    return MergedFiles(base, checkpoint_files(checkpoint), replace(model, lora=lora.config))


def open_base(checkpoint: Path, model: ModelSpec, lora: Adapters) -> TensorFiles:
    """Open the model that `lora.base` names, and refuse any but the one that was adapted."""
    base = open_weights(base_folder(checkpoint, lora), model, optional=[SCORE])
    if fingerprint(base, model) != lora.base_crc32:
        raise InputError(f"{lora.base} does not have the weights that {checkpoint} was trained on")
    return base


def base_folder(checkpoint: Path, lora: Adapters) -> Path:
    return model_folder(lora.base, f"the base model of {checkpoint}")


def fingerprint(files: TensorFiles, model: ModelSpec) -> int:
    """Return a checksum of the first row of each tensor of the text model, rounded to bf16."""
    crc32 = 0
    for name, shape in sorted(model.base.with_tower(False).shapes().items()):
        if name == SCORE:
            continue
        row = read(files, Region.whole(name, shape)._replace(bottom=1))
        crc32 = zlib.crc32(row.bfloat16().view(torch.int16).numpy().tobytes(), crc32)
    return crc32


def sampled_checksum(files: TensorFiles, model: ModelSpec, share: slice) -> int:
    """Return a sum of checksums over a share of those of a model's tensors that `files` has.

    The shares of several ranks add up to the same sum in any layout. Each tensor is sampled in a
    few places and rounded to bf16, so a checkpoint and its export have the same sum.
    """
    if isinstance(files, MergedFiles):  # The rounding of a merge may depend on the machine.
        of_adapters = sampled_checksum(files.adapters, replace(model, lora=files.lora), share)
        return sampled_checksum(files.base, model, share) + of_adapters
    total = 0
    for name, shape in sorted(model.shapes().items())[share]:
        if not files.has(whole := Region.whole(name, shape)):
            continue
        crc32 = zlib.crc32(name.encode())
        for block in _sampled_blocks(whole):
            values = read(files, block).bfloat16().view(torch.int16)
            crc32 = zlib.crc32(values.numpy().tobytes(), crc32)
        total += crc32
    return total


def _sampled_blocks(whole: Region) -> Iterator[Region]:
    """Yield a small tensor whole, and of a large one some rows from its first to its last."""
    rows = max(1, SAMPLED_BLOCK_SIZE // whole.columns)
    if whole.rows <= SAMPLED_BLOCKS * rows:
        yield whole
        return
    for number in range(SAMPLED_BLOCKS):
        top = (whole.rows - rows) * number // (SAMPLED_BLOCKS - 1)
        yield whole._replace(top=top, bottom=top + rows)


def absolute_if_local(path: str) -> str:
    """Return a model's folder as an absolute path, and an id on the Hub as it is."""
    local = Path(path).expanduser()
    return str(local.absolute()) if local.is_dir() else path


def describe_adapters(folder: Path, model: ModelSpec, path: str) -> Adapters | None:
    """Return what a checkpoint records of a model's adapters. `path` is the base, as given."""
    if not (lora := model.lora):
        return None
    return Adapters(
        rank=lora.rank,
        alpha=lora.alpha,
        targets=sorted(lora.targets),
        fused=lora.fused,
        doubled=lora.doubled,
        base=absolute_if_local(path),
        base_crc32=fingerprint(open_weights(folder, model, optional=[SCORE]), model),
    )
