"""Counts the FLOPs of an update, for the MFU."""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

from hybrid3d.batch.sample import Sample
from hybrid3d.job.role import Role
from hybrid3d.models.tower_costs import attention_flops, matrix_flops
from hybrid3d.vision.image import Images


def count_flops(role: Role, samples: Sequence[Sample]) -> dict[str, int]:
    """Return two counts of the FLOPs of an update on these samples.

    "mfu" follows verl's formula. "mfu_computed" counts only what is really computed: a shared
    prefix once, and the output layer only for trained tokens. The tower counts for the images that
    this rank knows of, which leaves out those that other ranks' episodes have added.
    """
    lengths = [len(each.prefix) + each.length for each in samples]
    tokens = sum(lengths)
    squares = sum(length**2 for length in lengths)
    nominal = role.model.update_flops(tokens, 2 * tokens, squares)  # verl counts the embedding

    tokens -= len(samples)  # Nothing is predicted from a sample's last token.
    if role.share_prompts:
        shared = [len(b.prefix) for a, b in pairwise(samples) if a.shares_prefix_with(b)]
        tokens -= sum(shared)
        squares -= sum(length**2 for length in shared)
    outputs = 0
    if role.model.head == "tokens":
        outputs = sum(each.num_outputs for each in samples)
    computed = role.model.update_flops(tokens, outputs, squares)
    if role.model.tower:
        nominal += _tower_flops(role, [each.images for each in samples])
        computed += _tower_flops(role, _computed_images(role, samples))
    return {"mfu": nominal, "mfu_computed": computed}


def _computed_images(role: Role, samples: Sequence[Sample]) -> list[Images]:
    """List the images that an update runs the tower on. A frozen tower's outputs are reused."""
    if not (role.trains_tower and samples):
        return []
    images = [samples[0].images]
    for before, each in pairwise(samples):
        shared = len(each.prefix_images) if before.shares_prefix_with(each) else 0
        images.append(each.images[shared:])
    return images


def _tower_flops(role: Role, images: Iterable[Images]) -> int:
    """Count the FLOPs of the tower's forward pass on these images, and of any backward pass."""
    tower = role.model.tower
    assert tower
    products = 0
    attention = 0
    for each in chain.from_iterable(images):
        tokens = each.image.tokens
        products += tokens.total * matrix_flops(tower)
        attention += tokens.total * attention_flops(tower, tokens.run_length)
    if not role.trains_tower:
        return products + attention
    return (2 if role.model.lora else 3) * products + 3 * attention
