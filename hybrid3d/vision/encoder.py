"""Computes the embeddings of images, each once, for the trainer and for generation alike."""

from collections.abc import Iterable
from functools import cache
from operator import attrgetter
from pathlib import Path

import torch
from cachetools import LRUCache
from torch import Tensor

from hybrid3d.vision.cache_sizes import FROZEN_OUTPUT_BYTES
from hybrid3d.vision.image import Image
from hybrid3d.vision.pixels import pixel_loader
from hybrid3d.vision.processor import ProcessorSettings
from hybrid3d.vision.tower import Tower


@cache
def _frozen_outputs(folder: Path, dtype: torch.dtype) -> LRUCache[Image, Tensor]:
    """Return the latest outputs of the tower in a model's files, which stay on the host."""
    return LRUCache(FROZEN_OUTPUT_BYTES, attrgetter("nbytes"))


class ImageEncoder:
    """Runs a tower on the pixels of images.

    If its weights stay those of the model in `frozen_as`, it keeps its outputs, and shares them
    with the process's other towers from that folder.
    """

    def __init__(
        self,
        tower: Tower,
        processor: ProcessorSettings,
        dtype: torch.dtype,
        frozen_as: Path | None,
    ) -> None:
        self._tower = tower
        self._pixels = pixel_loader(processor, dtype)
        self._kept = _frozen_outputs(frozen_as, dtype) if frozen_as else LRUCache(0)

    def prefetch(self, images: Iterable[Image]) -> None:
        """Start decoding images that will soon be needed."""
        self._pixels.prefetch(each for each in dict.fromkeys(images) if each not in self._kept)

    def encode(self, images: Iterable[Image], device: torch.device) -> dict[Image, Tensor]:
        """Return the tower's rows for each of these images."""
        wanted = list(dict.fromkeys(images))
        found = {each: self._kept[each].to(device) for each in wanted if each in self._kept}
        missing = [each for each in wanted if each not in found]
        if not missing:
            return found
        rows = self._tower(self._pixels.load(missing))
        outputs = rows.split([each.tokens.total for each in missing])
        for image, output in zip(missing, outputs, strict=True):
            found[image] = output
            if output.nbytes <= self._kept.maxsize:
                self._kept[image] = output.to("cpu", copy=True)
        return found
