"""Convert a checkpoint into a Hugging Face model folder."""

import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import torch

from hybrid3d.checkpoint.format import (
    UNTRAINED,
    checkpoint_files,
    copy_side_files,
    find_damage,
    read_summary,
    write_tensors,
)
from hybrid3d.data.tokenizer import correct_tokenizer_class
from hybrid3d.errors import InputError
from hybrid3d.models.families import read_model_spec
from hybrid3d.models.hf_config import read_json
from hybrid3d.models.pieces import Region
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.storage import Stored, nested, stored_tensors
from hybrid3d.models.tensor_files import TensorFiles, open_file

FILE_BYTES = 4 * 2**30  # This also bounds the memory used, unless one tensor is larger.


def export(checkpoint: Path, target: Path) -> None:
    """Write a checkpoint's actor to `target`, in the precision that it was trained in."""
    if checkpoint.name == "actor":
        checkpoint = checkpoint.parent
    dtype_name = read_summary(checkpoint).dtype
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder")
    if damage := find_damage(checkpoint, "actor", ["weight"]):
        raise InputError(damage)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
            _write(checkpoint, Path(scratch, "model"), dtype_name)
            Path(scratch, "model").replace(target)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error}") from error


def _write(checkpoint: Path, folder: Path, dtype_name: str) -> None:
    side_files, dtype = checkpoint / "actor/huggingface", getattr(torch, dtype_name)
    files, model = checkpoint_files(checkpoint), read_model_spec(side_files)
    listed = read_json(checkpoint / "actor/index.json").get("crc32", {})
    untrained = [checkpoint / "actor" / name for name in listed if name.startswith(UNTRAINED)]
    copy_side_files(side_files, folder)
    config = _exported_config(model.config, dtype_name, bool(untrained))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    correct_tokenizer_class(folder)

    groups = _tensors_by_file(model, dtype.itemsize)
    count = len(groups) + len(untrained)
    stems = [f"model-{n:05}-of-{count:05}" for n in range(1, count + 1)] if count > 1 else ["model"]
    paths = [folder / f"{stem}.safetensors" for stem in stems]
    for group, path in zip(groups, paths, strict=False):
        write_tensors(dict(_assembled(model, group, files, dtype)), path)
    for source, path in zip(untrained, paths[len(groups) :], strict=True):
        shutil.copyfile(source, path)
    if count > 1:
        names = {key: path.name for path in paths for key in open_file(path, "pt").offset_keys()}
        size = sum(path.stat().st_size for path in paths)
        index = {"metadata": {"total_size": size}, "weight_map": names}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _exported_config(config: dict[str, Any], dtype: str, has_untrained: bool) -> dict[str, Any]:
    config = config | dict.fromkeys({"dtype"} | config.keys() & {"torch_dtype"}, dtype)
    config.pop("quantization_config", None)
    if not has_untrained:
        config |= dict.fromkeys(config.keys() & {"num_nextn_predict_layers"}, 0)
    if "text_config" in config:
        config["text_config"] = _exported_config(config["text_config"], dtype, has_untrained)
    return config


def _tensors_by_file(model: ModelSpec, item_bytes: int) -> list[list[dict[str, Stored]]]:
    """Divide the export's tensors into files. Each tensor is given as the model's that it holds."""
    parts: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, place in stored_tensors(model, bool(model.family.stacked_experts)).items():
        parts[place.key][name] = place
    groups: list[list[dict[str, Stored]]] = []
    filled = FILE_BYTES
    for each in parts.values():
        size = prod(next(iter(each.values())).shape) * item_bytes
        if filled + size > FILE_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(each)
        filled += size
    return groups


def _assembled(
    model: ModelSpec, group: list[dict[str, Stored]], files: TensorFiles, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the names and the tensors of one file of the export."""
    shapes, constants = model.shapes(), model.constants()
    for parts in group:
        key, shape, *_ = next(iter(parts.values()))
        whole = torch.empty(shape, dtype=torch.float32 if key in constants else dtype)
        for name, place in parts.items():
            part = whole if place.expert is None else whole[place.expert]
            part = (part.T if place.transposed else part)[place.top :][: shapes[name][0]]
            files.read_into(Region.whole(name, shapes[name]), part)
        yield nested(model, key), whole
