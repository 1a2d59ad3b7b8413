"""The batch that generation makes, which also has each response's trajectory and score."""

import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hybrid3d.batch.batch import Batch, Summary
from hybrid3d.batch.segments import samples_of
from hybrid3d.batch.trajectory import Trajectory, numbers
from hybrid3d.batch.turn import NO_TOKENS
from hybrid3d.parallel_state.world import World


class GeneratedBatch(Batch):
    """A batch of sampled responses. It begins with the column `rollout_log_probs`, from vLLM."""

    trajectories: list[Trajectory]

    @classmethod
    def of(cls, trajectories: list[Trajectory], world: World) -> Self:
        samples = [samples_of(each) for each in trajectories]
        batch = cls(samples, [each.group for each in trajectories], world)
        batch.trajectories = trajectories
        own = [NO_TOKENS, *(trajectories[index].tokens for index in batch.own)]
        log_probs = np.concatenate([tokens.log_probs[tokens.mask] for tokens in own])
        batch.tokens.rollout_log_probs = torch.from_numpy(log_probs)
        return batch

    @property
    def scores(self) -> Tensor:
        return torch.tensor([each.score for each in self.trajectories], dtype=torch.float64)

    @property
    def components(self) -> dict[str, Tensor]:
        """Each number that the rewards have, per response. It is NaN where a response lacks it."""
        rows = [
            numbers({"score": each.score}) | each.reward.components for each in self.trajectories
        ]
        names = dict.fromkeys(name for row in rows for name in row)
        return {
            name: torch.tensor([row.get(name, math.nan) for row in rows], dtype=torch.float64)
            for name in names
        }

    def log_prob_gaps(self, log_probs: Tensor, step: int, least_count: int = 1) -> Summary | None:
        """Return statistics of how far these log-probs are from vLLM's. A collective.

        Only tokens that the weights after `step` sampled count, and the result is None if there are
        none. A response that replays the expert routing of older weights is left out. If the batch
        also has older tokens, the mean divides by at least `least_count`.
        """
        gaps = (log_probs - self.tokens.rollout_log_probs).abs()
        if all(each.version == step for each in self.trajectories):
            return self.summarize({"gap": gaps})["gap"]
        flags = [NO_TOKENS.mask]
        for index in self.own:
            each = self.trajectories[index]
            comparable = each.routing is None or each.version == step
            flags.append((each.tokens.versions[each.tokens.mask] == step) & comparable)
        current = torch.from_numpy(np.concatenate(flags))
        found = self.summarize({"gap": gaps.where(current, 0), "count": current})
        count = found["count"].sum
        if not count:
            return None
        return found["gap"]._replace(mean=found["gap"].sum / max(count, least_count))

    def _part(self, indices: list[int]) -> Self:
        part = super()._part(indices)
        part.trajectories = [self.trajectories[index] for index in indices]
        return part
