"""Samples with images, packed into a micro-batch."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybrid3d.batch.sample import Sample, as_tree
from hybrid3d.job.role import Budget
from hybrid3d.models.vision import Encoder, TowerTensors, VisionSpec
from hybrid3d.parallel_state.layout import Layout
from hybrid3d.training.micro_batches import padded_lengths, plan_micro_batches
from hybrid3d.training.packing import pack
from hybrid3d.training.sharing import Sharing, as_branches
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
    samples = as_tree(samples)
    ((plan,),) = plan_micro_batches(samples, Budget(1000), ONE_RANK, Sharing.TREE)
    (length,) = padded_lengths(samples, [plan], ONE_RANK)
    first_tokens = dict.fromkeys(range(len(samples)), 0)
    batch = pack(samples, first_tokens, plan, length, torch.device("cpu"), tower=TOWER)

    image_at = {int(row): each.image.digest for each in batch.images for row in each.rows}
    assert len(image_at) == sum(len(each.rows) for each in batch.images)
    blocks = [
        query_rows[start:end].tolist()
        for query_rows, seqs in batch.attention.blocks.values()
        for start, end in pairwise(seqs.query_ends)
    ]
    assert blocks == [each.rows.tolist() for each in batch.images]
    positions = batch.positions.expand(3, -1).T.tolist()
    rows, start = [], 0
    for index, shared in plan:
        end = start + samples[index].input_length - shared
        rows, start = [*rows[:shared], *range(start, end)], end
        assert [(image_at.get(row), tuple(positions[row])) for row in rows] == meanings[index][:-1]


def test_equal_ids_with_other_images_share_no_prefix():
    first, second, other = (sample_of(parts)[0] for parts in ("at", "at", "bt"))
    assert np.array_equal(first.prefix, other.prefix)
    branches = as_branches([first, second, other], range(3), Sharing.TREE)
    assert [branch.shared for branch in branches] == [0, len(first.prefix), 0]


def test_an_images_tokens_cannot_be_trained():
    with pytest.raises(ValueError, match="outside of its mask"):
        Sample.of([1, 0, 0, 0], [0, 0, 0, 1], (PlacedImage(IMAGES["c"], (1,)),))
