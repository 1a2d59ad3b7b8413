"""Convert a checkpoint into a Hugging Face model folder."""

import json
import tempfile
from math import prod
from pathlib import Path

import torch

from hybrid3d.checkpoint.format import (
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
    shapes, in_fp32 = model.shapes(), dict.fromkeys(model.constants(), torch.float32)
    copy_side_files(side_files, folder)
    config = read_json(folder / "config.json")
    config |= dict.fromkeys({"dtype"} | config.keys() & {"torch_dtype"}, dtype_name)
    config |= dict.fromkeys(config.keys() & {"num_nextn_predict_layers"}, 0)
    config.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    correct_tokenizer_class(folder)

    sizes = {name: prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    groups: list[list[str]] = []
    filled = FILE_BYTES
    for name, size in sizes.items():
        if filled + size > FILE_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    weight_map: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}" if len(groups) > 1 else "model"
        tensors = {n: torch.empty(shapes[n], dtype=in_fp32.get(n, dtype)) for n in names}
        for name, tensor in tensors.items():
            files.read_into(Region.whole(name, tensor.shape), tensor)
        write_tensors(tensors, folder / f"{file}.safetensors")
        weight_map |= dict.fromkeys(names, f"{file}.safetensors")
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
