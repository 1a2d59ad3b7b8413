"""Preparing one pass of a model over a batch: from the samples to packed micro-batches."""

from dataclasses import replace
from itertools import chain, groupby
from typing import NamedTuple

import torch

from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.job.role import Budget, Role
from hybrid3d.kernels.attention_tiles import Tiling
from hybrid3d.models.attention import AttentionConfig, MLAConfig
from hybrid3d.models.delta_net import GatedDeltaNetConfig
from hybrid3d.models.spec import ModelSpec
from hybrid3d.training.dispatch import Dispatch
from hybrid3d.training.micro_batches import MicroBatchPlan, padded_lengths, plan_micro_batches
from hybrid3d.training.outputs import count_rows
from hybrid3d.training.packing import MicroBatch, pack, sent
from hybrid3d.training.sharing import Branch, Sharing


class Pass(NamedTuple):
    """This rank's micro-batch plan for one pass of a model over a batch, and its input tokens."""

    role: Role
    dispatch: Dispatch
    plans: list[MicroBatchPlan]
    lengths: list[int]
    output_rows: int
    groups: list[int] | None  # Each sample has its group here, if groups must stay whole.
    all_branches: list[Branch]  # of all ranks

    @classmethod
    def over(
        cls,
        batch: Batch,
        role: Role,
        budget: Budget,
        sharing: Sharing,
        columns: PerToken,
        whole_groups: bool = False,
    ) -> "Pass":
        """Plan all ranks' micro-batches, and send each rank the tokens it needs. A collective."""
        layout = role.layout
        groups = batch.groups.run.tolist() if whole_groups else None
        by_dp_rank = plan_micro_batches(batch.samples, budget, layout, sharing, groups)
        branches = [[branch for plan in own for branch in plan] for own in by_dp_rank]
        indices = [[branch.sample for branch in own] for own in branches]
        plans = by_dp_rank[layout.cp_group(batch.world.rank)]
        lengths = padded_lengths(batch.samples, plans, layout)
        rows = count_rows(role, columns, backward=torch.is_grad_enabled())
        dispatch = Dispatch(batch, indices, role, columns)
        return cls(role, dispatch, plans, lengths, rows, groups, list(chain(*branches)))

    def micro_batch(self, index: int, rank: int, device: torch.device) -> MicroBatch:
        """Pack one of this rank's micro-batches, and start to copy it to the device."""
        plan = self.plans[index]
        batch = pack(
            self.dispatch.samples,
            self.dispatch.first_tokens,
            plan,
            self.lengths[index],
            device,
            self.dispatch.routed_layers(rank),
            _tilings(self.role.model),
            self.role.layout.own_tokens(rank),
            self.role.model.tower,
            _taps(self.role.model),
        )
        if not self.groups:
            return batch
        runs = groupby((branch.sample for branch in plan), self.groups.__getitem__)
        sizes = [len(list(members)) for _, members in runs]
        return replace(batch, group_sizes=sent(sizes, device))


def _tilings(model: ModelSpec) -> set[Tiling]:
    """Return the kinds of tiles that the model's attention layers need."""
    tilings = set()
    for mixer in (layer.mixer for layer in model.layer_counts):
        if isinstance(mixer, AttentionConfig):
            tilings.add(Tiling.of(mixer.sliding_window, mixer.sinks, mixer.head_dim))
        elif isinstance(mixer, MLAConfig):
            tilings.add(Tiling.of(None, False, mixer.qk_head_dim))
    return tilings


def _taps(model: ModelSpec) -> int:
    """Return the width of the convolution in the model's recurrent layers, or 0 without those."""
    for mixer in (layer.mixer for layer in model.layer_counts):
        if isinstance(mixer, GatedDeltaNetConfig):
            return mixer.conv_kernel_dim
    return 0
