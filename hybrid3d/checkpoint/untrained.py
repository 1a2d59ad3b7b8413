"""Copies the tensors that a model has but a run does not train, so that an export has them too."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from hybrid3d.checkpoint.format import UNTRAINED, flush, read_summary, write_tensors
from hybrid3d.checkpoint.weights import base_folder, open_weights, read, untrained_files
from hybrid3d.models.files import FP8_SCALES, ModelFiles
from hybrid3d.models.hub import checkpoint_of
from hybrid3d.models.pieces import Region
from hybrid3d.models.spec import SCORE, ModelSpec
from hybrid3d.models.storage import nested

FileReader = Callable[[], dict[str, Tensor]]


def write_untrained(source: Path, model: ModelSpec, target: Path, share: slice) -> Iterator[Path]:
    """Write this share of the tensors in `source` that `model` lacks, and yield each file.

    They are grouped as in the source's own files, of which one at a time is in memory.
    """
    for number, read_file in list(enumerate(_files(source, model)))[share]:
        path = target / f"{UNTRAINED}{number:05}.safetensors"
        write_tensors(read_file(), path)
        flush(path)
        yield path


def _files(source: Path, model: ModelSpec) -> list[FileReader]:
    checkpoint = checkpoint_of(source)
    if not checkpoint:
        files = ModelFiles(source, model)
        return _by_file(files, files.untrained())
    summary = read_summary(checkpoint)
    if summary.tower and not model.tower:  # An earlier run trained it, and this one does not.
        whole = model.with_tower()
        return [*_files(source, whole), partial(_read_tower, source, whole, summary.dtype)]
    if summary.lora:
        return _files(base_folder(checkpoint, summary.lora), model)
    files = untrained_files(checkpoint, model)
    return _by_file(files, [key for key in files.headers if key not in files.places])


def _by_file(files: ModelFiles, keys: list[str]) -> list[FileReader]:
    def read_file(own: list[str]) -> dict[str, Tensor]:
        return {files.headers[key].key: files.whole(key) for key in own}

    by_file = defaultdict(list)
    for key in keys:
        if not key.endswith(FP8_SCALES):
            by_file[files.headers[key].file].append(key)
    return [partial(read_file, own) for own in by_file.values()]


def _read_tower(source: Path, model: ModelSpec, dtype: str) -> dict[str, Tensor]:
    assert model.tower
    files = open_weights(source, model, optional=[SCORE])
    tensors = {}
    for name, shape in model.tower.tensors.shapes.items():
        values = read(files, Region.whole(name, shape)).view(shape)
        tensors[nested(model, name)] = values.to(getattr(torch, dtype))
    return tensors
