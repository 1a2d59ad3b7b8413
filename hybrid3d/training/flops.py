"""Counts the FLOPs of an update, for the MFU."""

from collections.abc import Sequence
from itertools import pairwise

from hybrid3d.batch.sample import Sample
from hybrid3d.job.role import Role


def count_flops(role: Role, samples: Sequence[Sample]) -> dict[str, int]:
    """Return two counts of the FLOPs of an update on these samples.

    "mfu" follows verl's formula. "mfu_computed" counts only what is really computed: a shared
    prefix once, and the output layer only for trained tokens.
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
    return {"mfu": nominal, "mfu_computed": role.model.update_flops(tokens, outputs, squares)}
