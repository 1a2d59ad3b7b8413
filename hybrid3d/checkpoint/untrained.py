"""Copies the tensors that a model has but no engine loads, so that an export has them too."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from hybrid3d.checkpoint.format import UNTRAINED, flush, read_summary, write_tensors
from hybrid3d.checkpoint.weights import base_folder
from hybrid3d.models.files import FP8_SCALES, ModelFiles
from hybrid3d.models.hub import checkpoint_of
from hybrid3d.models.spec import ModelSpec


def write_untrained(source: Path, model: ModelSpec, target: Path, share: slice) -> Iterator[Path]:
    """Write this share of the untrained tensors of the model in `source`, and yield each file.

    They are grouped as in the model's own files, of which one at a time is in memory.
    """
    if (checkpoint := checkpoint_of(source)) and (lora := read_summary(checkpoint).lora):
        yield from write_untrained(base_folder(checkpoint, lora), model, target, share)
    elif checkpoint:
        for path in sorted(source.parent.glob(f"{UNTRAINED}*"))[share]:
            flush(shutil.copyfile(path, target / path.name))
            yield target / path.name
    else:
        files, by_file = ModelFiles(source, model), defaultdict(list)
        for key in files.untrained():
            if not key.endswith(FP8_SCALES):
                by_file[files.headers[key].file].append(key)
        for number, keys in list(enumerate(by_file.values()))[share]:
            path = target / f"{UNTRAINED}{number:05}.safetensors"
            write_tensors({files.headers[key].key: files.whole(key) for key in keys}, path)
            flush(path)
            yield path
