"""Preparing one pass of a model over a batch: from the trajectories to packed micro-batches."""

from typing import NamedTuple

import torch

from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.job.role import Budget, Role
from hybrid3d.training.dispatch import Dispatch
from hybrid3d.training.packing import (
    MicroBatch,
    MicroBatchPlan,
    pack,
    padded_lengths,
    plan_micro_batches,
)


class Pass(NamedTuple):
    """This rank's micro-batch plan for one pass of a model over a batch, and its input tokens."""

    role: Role
    dispatch: Dispatch
    plans: list[MicroBatchPlan]
    lengths: list[int]

    @classmethod
    def over(cls, batch: Batch, role: Role, budget: Budget, columns: PerToken) -> "Pass":
        """Plan all ranks' micro-batches, and send each rank the tokens it needs. A collective."""
        layout = role.layout
        by_dp_rank = plan_micro_batches(batch.trajectories, budget, layout, role.share_prompts)
        indices = [[i for plan in own for group in plan for i in group] for own in by_dp_rank]
        plans = by_dp_rank[layout.dp_rank(batch.world.rank)]
        lengths = padded_lengths(batch.trajectories, plans, layout)
        return cls(role, Dispatch(batch, indices, role, columns), plans, lengths)

    def micro_batches(self, rank: int, device: torch.device) -> list[MicroBatch]:
        """Pack this rank's micro-batches, and copy them to the device."""
        tokens = self.dispatch.trajectories, self.dispatch.first_tokens
        layers = self.dispatch.routed_layers(rank)
        each = zip(self.plans, self.lengths, strict=True)
        return [pack(*tokens, plan, length, device, layers) for plan, length in each]
