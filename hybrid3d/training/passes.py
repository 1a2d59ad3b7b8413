"""Preparing one pass of a model over a batch: from the trajectories to packed micro-batches."""

from typing import NamedTuple

import torch

from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.job.role import Budget, Role
from hybrid3d.kernels.attention_tiles import Tiling
from hybrid3d.models.attention import AttentionConfig, MLAConfig
from hybrid3d.models.spec import ModelSpec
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
    output_rows: int

    @classmethod
    def over(cls, batch: Batch, role: Role, budget: Budget, columns: PerToken) -> "Pass":
        """Plan all ranks' micro-batches, and send each rank the tokens it needs. A collective."""
        layout = role.layout
        by_dp_rank = plan_micro_batches(batch.trajectories, budget, layout, role.share_prompts)
        indices = [[i for plan in own for group in plan for i in group] for own in by_dp_rank]
        plans = by_dp_rank[layout.cp_group(batch.world.rank)]
        lengths = padded_lengths(batch.trajectories, plans, layout)
        other_labels = columns.teacher_ids.shape[1] if hasattr(columns, "teacher_ids") else 0
        rows = 2 + other_labels + 2 * role.top_k.k if role.model.head == "tokens" else 1
        rows += role.sum_pi_squared and not torch.is_grad_enabled()
        return cls(role, Dispatch(batch, indices, role, columns), plans, lengths, rows)

    def micro_batches(self, rank: int, device: torch.device) -> list[MicroBatch]:
        """Pack this rank's micro-batches, and copy them to the device."""
        tokens = self.dispatch.trajectories, self.dispatch.first_tokens
        layers = self.dispatch.routed_layers(rank)
        each = zip(self.plans, self.lengths, strict=True)
        tilings, own = _tilings(self.role.model), self.role.layout.own_tokens(rank)
        return [pack(*tokens, plan, length, device, layers, tilings, own) for plan, length in each]


def _tilings(model: ModelSpec) -> set[Tiling]:
    """Return the kinds of tiles that the model's attention layers need."""
    tilings = set()
    for mixer in (layer.mixer for layer in model.layer_counts):
        if isinstance(mixer, AttentionConfig):
            tilings.add(Tiling.of(mixer.sliding_window, mixer.sinks, mixer.head_dim))
        elif isinstance(mixer, MLAConfig):
            tilings.add(Tiling.of(None, False, mixer.qk_head_dim))
    return tilings
