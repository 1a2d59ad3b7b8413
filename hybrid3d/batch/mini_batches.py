"""Divides a batch into the mini-batches of a step, each of which gets one optimizer step."""

from collections import defaultdict

import numpy as np

from hybrid3d.batch.batch import Batch
from hybrid3d.config.schema import Trained


def split_into_mini_batches(batch: Batch, settings: Trained, seed: list[int]) -> list[list[int]]:
    """Return the response indices of each mini-batch, over all PPO epochs. Groups stay whole."""
    members = defaultdict(list)
    for index, group in enumerate(batch.group_ids):
        members[group].append(index)
    order = np.arange(batch.num_groups)
    size = settings.ppo_mini_batch_size
    mini_batches = []
    for epoch in range(settings.ppo_epochs):
        if settings.shuffle:
            order = np.random.default_rng([*seed, epoch]).permutation(len(order))
        for start in range(0, len(order), size):
            groups = order[start : start + size].tolist()
            mini_batches.append(sorted(index for group in groups for index in members[group]))
    return [indices for indices in mini_batches if indices]
