"""Keeps in a checkpoint the actor's tensors that are not trained, so that an export has them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from hybrid3d.checkpoint.format import UNTRAINED, flush, write_tensors
from hybrid3d.models.files import FP8_SCALES, ModelFiles


def write_untrained(files: ModelFiles, folder: Path, share: slice) -> Iterator[Path]:
    """Write this share of the model's untrained tensors, and yield each file.

    They are grouped as in the model's own files, of which one at a time is in memory.
    """
    by_file = defaultdict(list)
    for key in files.untrained():
        if not key.endswith(FP8_SCALES):
            by_file[files.headers[key].file].append(key)
    for number, keys in list(enumerate(by_file.values()))[share]:
        path = folder / f"{UNTRAINED}{number:05}.safetensors"
        write_tensors({files.headers[key].key: files.whole(key) for key in keys}, path)
        flush(path)
        yield path
