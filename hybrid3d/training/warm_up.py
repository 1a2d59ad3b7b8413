"""Makes the batches that a model runs on once, before vLLM starts."""

from dataclasses import replace

import numpy as np
import PIL.Image

from hybrid3d.batch.batch import Batch
from hybrid3d.batch.sample import Sample
from hybrid3d.job.role import Budget, Role
from hybrid3d.parallel_state.world import World
from hybrid3d.training.micro_batches import row_multiple
from hybrid3d.vision.decoding import encode
from hybrid3d.vision.image import PlacedImage
from hybrid3d.vision.processor import image_processor

TUNING_SEQUENCES = 16
TUNING_LENGTH = 256
USUAL_LENGTH = 1024  # A budget in sequences is taken to allow this many tokens for each.
PICTURE_SIZE = 224, 224


def warm_up_batches(role: Role, budget: Budget, world: World) -> list[tuple[Batch, Budget]]:
    """Return the batches that reach all of a model's kernels, each with its budget."""
    batch, own_budget = _plain_batch(role, budget, world)
    batches = [(batch, own_budget)]
    if world.device.type != "cuda":
        return batches
    if role.model.recurrent and role.share_prompts:  # fla-core has other kernels for states.
        batches.append((_with_shared_prompts(batch), own_budget))
    if role.model.tower:
        batches.append(batch_with_images(role, world))
    return batches


def _plain_batch(role: Role, budget: Budget, world: World) -> tuple[Batch, Budget]:
    """Return a batch that makes every rank allocate what it will keep, and the budget for it.

    Each CP rank gets trained tokens, or else cuBLAS's workspace would come with the first step.
    A recurrent model gets enough to fill the GPU: fla-core tunes its kernels on their first input.
    """
    layout = role.layout
    count = 1
    length = row_multiple(layout) if layout.cp > 1 else 1
    if role.model.recurrent and world.device.type == "cuda":
        length = max(length, TUNING_LENGTH)
        room = budget.sequences * USUAL_LENGTH if budget.sequences else budget.tokens // 2
        count = min(TUNING_SEQUENCES, max(1, room // length))
    ids = np.arange(length, dtype=np.int32) % role.model.vocab_size  # which go to many experts
    mask = np.ones(length, bool)
    groups = list(range(count * layout.cp_groups))
    responses = [
        [Sample(ids[:1], length, length, prefix_key=n, ids=ids, mask=mask)] for n in groups
    ]
    return Batch(responses, groups, world), Budget(count * length)


def _with_shared_prompts(batch: Batch) -> Batch:
    """Make the first half of each sample a prompt, which it shares with one neighbour."""
    responses = []
    for number, sample in enumerate(batch.samples):
        halved = Sample.of(sample.ids, np.arange(sample.length) >= sample.length // 2)
        responses.append([replace(halved, prefix_key=number // 2)])
    return Batch(responses, batch.group_ids, batch.world)


def batch_with_images(role: Role, world: World) -> tuple[Batch, Budget]:
    """Return a batch that runs the vision tower on every rank that has it, and its budget."""
    assert role.processor
    picture = encode(PIL.Image.new("RGB", PICTURE_SIZE))
    image = image_processor(role.processor).image("a blank picture", picture)
    tokens = image.tokens
    copies = -(-2 * row_multiple(role.layout) // tokens.total)  # No rank's rows are all padding.
    starts = 1 + tokens.run_length * np.arange(copies * tokens.runs).reshape(copies, -1)
    images = tuple(PlacedImage(image, tuple(each)) for each in starts.tolist())
    ids = np.zeros(copies * tokens.total + 2, np.int32)
    sample = Sample.of(ids, np.arange(len(ids)) == len(ids) - 1, images)
    groups = list(range(role.layout.cp_groups))
    responses = [[replace(sample, prefix_key=number)] for number in groups]
    return Batch(responses, groups, world), Budget(len(ids))
