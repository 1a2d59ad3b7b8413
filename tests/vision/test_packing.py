"""Samples with images, packed into a micro-batch."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybrid3d.batch.sample import Sample, with_common_prefix
from hybrid3d.job.role import Budget
from hybrid3d.models.vision import Encoder, TowerTensors, VisionSpec
from hybrid3d.parallel_state.layout import Layout
from hybrid3d.training.micro_batches import padded_lengths, plan_micro_batches
from hybrid3d.training.packing import pack
from hybrid3d.vision.image import Image, ImageTokens, PlacedImage

TOWER = VisionSpec(TowerTensors(), Encoder(*[1] * 7), 0, (0, 1, 2), bidirectional=True)
GRIDS = {"a": (2, 3), "b": (2, 3), "c": (3, 1)}
IMAGES = {name: Image(name, b"", ImageTokens("", 1, grid)) for name, grid in GRIDS.items()}
ONE_RANK = Layout(1, 1, (1,))


def sample_of(parts):
    """`t` is a token of context, and `T` one that is trained. Also what each token stands for."""
    ids, mask, images, meanings = [], [], [], []
    position = 0
    for part in ["t", *parts, "T"]:
        if part in IMAGES:
            images.append(PlacedImage(IMAGES[part], (len(ids),)))
            for row, column in product(*map(range, GRIDS[part])):
                meanings.append((part, (position, position + row, position + column)))
            position += max(GRIDS[part])
        else:
            meanings.append((None, (position,) * 3))
            position += 1
        count = len(meanings) - len(ids)
        ids += [0 if part in IMAGES else 1] * count
        mask += [part == "T"] * count
    return Sample.of(ids, mask, tuple(images)), meanings


@given(st.lists(st.lists(st.sampled_from("abctT"), max_size=5), min_size=1, max_size=4))
def test_each_sample_sees_its_own_images_at_their_positions(conversations):
    samples, meanings = zip(*map(sample_of, conversations), strict=True)
    samples = with_common_prefix(samples)
    ((plan,),) = plan_micro_batches(samples, Budget(1000), ONE_RANK, share_prefixes=True)
    assert len(plan) == 1
    (length,) = padded_lengths(samples, [plan], ONE_RANK)
    first_tokens = dict.fromkeys(range(len(samples)), 0)
    batch = pack(samples, first_tokens, plan, length, torch.device("cpu"), tower=TOWER)

    image_at = {int(row): each.image.digest for each in batch.images for row in each.rows}
    assert len(image_at) == sum(len(each.rows) for each in batch.images)
    blocks = [each.key_rows[-each.length :].tolist() for each in batch.attention.blocks]
    assert blocks == [each.rows.tolist() for each in batch.images]
    positions = batch.positions.expand(3, -1).T.tolist()
    prefix = list(range(len(samples[0].prefix)))
    start = len(prefix)
    for sample, expected in zip(samples, meanings, strict=True):
        rows = prefix + list(range(start, start := start + sample.length - 1))
        assert [(image_at.get(row), tuple(positions[row])) for row in rows] == expected[:-1]


def test_equal_ids_with_other_images_share_no_prefix():
    first, second, other = (sample_of(parts)[0] for parts in ("at", "at", "bt"))
    assert np.array_equal(first.prefix, other.prefix)
    assert first.shares_prefix_with(second)
    assert not first.shares_prefix_with(other)


def test_an_images_tokens_cannot_be_trained():
    with pytest.raises(ValueError, match="outside of its mask"):
        Sample.of([1, 0, 0, 0], [0, 0, 0, 1], (PlacedImage(IMAGES["c"], (1,)),))
