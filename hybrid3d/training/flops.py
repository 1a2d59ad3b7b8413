"""Counts the FLOPs of an update, for the MFU."""

from collections.abc import Iterable, Sequence
from itertools import chain

from hybrid3d.batch.sample import Sample
from hybrid3d.job.role import Role
from hybrid3d.models.tower_costs import attention_flops, matrix_flops
from hybrid3d.training.sharing import Branch, count_tokens
from hybrid3d.vision.image import Images, between


def count_flops(
    role: Role, samples: Sequence[Sample], branches: Sequence[Branch]
) -> dict[str, int]:
    """Return two counts of the FLOPs of an update on these samples, packed as these branches.

    "mfu" follows verl's formula. "mfu_computed" counts only what is really computed: a shared
    token once, and the output layer only for trained tokens. The tower counts for the images that
    this rank knows of, which leaves out those that other ranks' episodes have added.
    """
    lengths = [len(each.prefix) + each.length for each in samples]
    tokens = sum(lengths)
    squares = sum(length**2 for length in lengths)
    nominal = role.model.update_flops(tokens, 2 * tokens, squares)  # verl counts the embedding

    tokens = count_tokens(samples, branches)
    squares = sum(lengths[index] ** 2 - shared**2 for index, shared in branches)
    outputs = 0
    if role.model.head == "tokens":
        outputs = sum(each.num_outputs for each in samples)
    computed = role.model.update_flops(tokens, outputs, squares)
    if role.model.tower:
        nominal += _tower_flops(role, [each.images for each in samples])
    if role.trains_tower:  # A frozen tower's outputs are reused.
        new = [between(samples[index].images, shared, lengths[index]) for index, shared in branches]
        computed += _tower_flops(role, new)
    return {"mfu": nominal, "mfu_computed": computed}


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
