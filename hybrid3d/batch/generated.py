"""The batch that generation makes, which also has each response's trajectory and score."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from hybrid3d.batch.batch import Batch
from hybrid3d.batch.segments import samples_of
from hybrid3d.batch.trajectory import Trajectory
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

    def _part(self, indices: list[int]) -> Self:
        part = super()._part(indices)
        part.trajectories = [self.trajectories[index] for index in indices]
        return part
