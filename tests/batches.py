"""Batches made by hand, for tests that need no generation."""

import numpy as np
import torch

from hybrid3d.batch.generated import GeneratedBatch
from hybrid3d.batch.trajectory import Reward
from tests import tiny


def by_hand(lengths, per_group=2, prompt_length=5):
    """Samples in the oracle's form."""
    rng, samples = np.random.default_rng(0), []
    for index, length in enumerate(lengths):
        group = index // per_group
        prompt = np.random.default_rng(group).integers(101, size=prompt_length + group)
        samples.append(
            {
                "uid": group,
                "prompt_ids": prompt.tolist(),
                "response_ids": rng.integers(101, size=length).tolist(),
                "score": float(rng.normal()),
                "mask": torch.ones(length, dtype=torch.bool),
            }
        )
    return samples


def batch_of(world, samples):
    """The ranks own the samples in turn, backwards, and each keeps only its own tokens."""
    trajectories = []
    for index, s in enumerate(samples):
        tokens = s["response_ids"], s["mask"].numpy(), s.get("sampled_with")
        fields = {"owner": ~index % world.size, "reward": Reward(s["score"])}
        trajectories.append(tiny.trajectory(s["uid"], s["prompt_ids"], *tokens, **fields))
        if fields["owner"] != world.rank:
            trajectories[-1].drop_tokens()
    return GeneratedBatch.of(trajectories, world)
