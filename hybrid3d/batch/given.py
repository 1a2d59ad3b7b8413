"""Makes a batch of samples that every rank has been given, such as the rows of SFT."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hybrid3d.batch.batch import Batch
from hybrid3d.batch.sample import Sample, as_tree
from hybrid3d.parallel_state.world import World

Given = Sequence[Sample | Sequence[Sample]]  # Each item is a group: one sample, or several.
SHORTEST_IMAGE = 4  # So many image tokens in a row are no text that merely names one.


def batch_of(given: Given, vocab_size: int, world: World) -> Batch:
    """Return a batch with a response for each sample. The ranks own its groups in turn.

    Every rank must call this, with the same samples.
    """
    responses = []
    group_ids = []
    checksum = 0
    for number, item in enumerate(given):
        for sample in as_tree(_group(item, number)):
            ids = np.concatenate([sample.prefix, sample.ids], dtype=np.int64, casting="unsafe")
            if ids.min() < 0 or ids.max() >= vocab_size:
                raise ValueError(
                    f"item {number} of the batch has ids outside the model's {vocab_size}"
                )
            checksum = zlib.crc32(ids.tobytes() + sample.mask.tobytes(), checksum)
            if sample.images:
                checksum = zlib.crc32(repr(sample.images).encode(), checksum)
            responses.append([replace(sample, owner=number % world.size)])
            group_ids.append(number)
    sizes = [(len(each.prefix), each.length) for (each,) in responses]
    if not world.agrees_on(hash((checksum, *sizes, *group_ids))):
        raise ValueError("the ranks have given different samples; each must give the whole batch")
    return Batch(responses, group_ids, world)


def refuse_lost_images(given: Given, token_id: int) -> None:
    """Raise if a sample has a picture's tokens without that picture, and so would train blind."""
    for number, item in enumerate(given):
        for sample in _group(item, number):
            is_lost = np.concatenate([sample.prefix, sample.ids]) == token_id
            is_lost[len(sample.prefix) :] &= ~sample.mask
            for image in sample.images:
                is_lost[image.places] = False
            if bytes([True] * SHORTEST_IMAGE) in is_lost.tobytes():
                raise ValueError(
                    f"item {number} of the batch has an image's tokens but not the image; give "
                    "Sample.of the row's images, or make the sample with session.samples_of"
                )


def _group(item: Sample | Sequence[Sample], number: int) -> Sequence[Sample]:
    if isinstance(item, Sample):
        return [item]
    if not (isinstance(item, Sequence) and item and all(isinstance(x, Sample) for x in item)):
        raise ValueError(f"item {number} of the batch is neither a Sample nor a list of them")
    return item
