"""Decodes and resizes images in background threads, and keeps the latest results."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from hybrid3d.vision.cache_sizes import PIXEL_BYTES
from hybrid3d.vision.image import Image
from hybrid3d.vision.processor import ProcessorSettings, image_processor

MAX_THREADS = 8


class _Entry(NamedTuple):
    tensors: Future[dict[str, Tensor]]
    size: int  # in bytes


class PixelLoader:
    """Gives the tensors that a tower reads. All of a process's models share one."""

    def __init__(self, settings: ProcessorSettings, dtype: torch.dtype) -> None:
        self._processor = image_processor(settings)
        self._dtype = dtype
        self._bytes_per_token = settings.encoder.values_per_token * dtype.itemsize
        threads = min(MAX_THREADS, len(os.sched_getaffinity(0)))
        self._threads = ThreadPoolExecutor(threads, "hybrid3d-pixels")
        self._entries: LRUCache[Image, _Entry] = LRUCache(PIXEL_BYTES, attrgetter("size"))

    def prefetch(self, images: Iterable[Image]) -> None:
        """Start on images that will soon be needed, as far as half of the cache holds them."""
        room = PIXEL_BYTES // 2
        for image in images:
            room -= self._size(image)
            if room < 0:
                return
            self._start(image)

    def load(self, images: Iterable[Image]) -> list[dict[str, Tensor]]:
        futures = [self._start(image) for image in images]
        return [future.result() for future in futures]

    def _size(self, image: Image) -> int:
        return min(PIXEL_BYTES, image.tokens.total * self._bytes_per_token)

    def _start(self, image: Image) -> Future[dict[str, Tensor]]:
        if image not in self._entries:
            future = self._threads.submit(self._tensors, image)
            self._entries[image] = _Entry(future, self._size(image))
        return self._entries[image].tensors

    def _tensors(self, image: Image) -> dict[str, Tensor]:
        processed = self._processor.pixels(image)
        kinds = {
            "pixel_values": self._dtype,
            "image_grid_thw": torch.int64,
            "pixel_attention_mask": torch.bool,
        }
        return {name: processed[name].to(kinds[name]) for name in kinds if name in processed}


pixel_loader = cache(PixelLoader)
