"""Sends tokens from the ranks that store them to those that run the model, and outputs back."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.batch.sample import Sample
from hybrid3d.job.role import Role


class Dispatch:
    """The part of a batch that this rank's DP replica computes on. Creating it is a collective.

    Every rank of the replica gets the token ids, and the expert routing of its own layers. Only the
    last pipeline stage, which computes the loss, gets the per-token tensors. The
    ranks of a CP group count as one DP rank here.
    """

    def __init__(
        self, batch: Batch, by_dp_rank: Sequence[Sequence[int]], role: Role, columns: PerToken
    ) -> None:
        """Exchange the tokens. `by_dp_rank` lists the sample indices of each DP rank."""
        self._batch = batch
        self._role = role
        self._layout = role.layout
        rank = batch.world.rank
        dp_rank = role.layout.cp_group(rank)
        self._outgoing: dict[int, list[int]] = defaultdict(list)  # own indices, by DP rank
        self._incoming: dict[int, list[int]] = defaultdict(list)  # this DP rank's, by owner
        for other, indices in enumerate(by_dp_rank):
            for index in indices:
                owner = batch.samples[index].owner
                if owner == rank:
                    self._outgoing[other].append(index)
                if other == dp_rank:
                    self._incoming[owner].append(index)

        ranks = range(self._layout.size)
        destinations = {r for r in ranks if self._layout.cp_group(r) in self._outgoing}
        received = batch.world.exchange(
            destinations, self._incoming, lambda to: self._message(to, columns)
        )
        self.samples: dict[int, Sample] = {}
        self.first_tokens: dict[int, int] = {}  # where each starts in this rank's columns
        self.num_tokens = 0
        for owner, indices in self._incoming.items():
            for index, fields in zip(indices, received[owner][0], strict=True):
                sample = replace(batch.samples[index], **fields)
                self.samples[index] = sample
                self.first_tokens[index] = self.num_tokens
                self.num_tokens += sample.num_outputs
        self.columns = PerToken()
        if not self._is_last_stage(rank):
            return
        for name, own in vars(columns).items():
            parts = (torch.from_numpy(received[owner][1].pop(name)) for owner in self._incoming)
            setattr(self.columns, name, torch.cat([own[:0], *parts]))

    def _is_last_stage(self, rank: int) -> bool:
        return self._layout.pp_rank(rank) == self._layout.pp - 1

    def routed_layers(self, rank: int) -> list[int]:
        """Return the MoE layers that a rank runs, as indices into the model's `expert_layers`."""
        layout = self._layout
        expert_layers = self._role.model.expert_layers
        own = {layer for stage in layout.own_stages(rank) for layer in layout.layers(stage)}
        return [place for place, layer in enumerate(expert_layers) if layer in own]

    def _message(self, to: int, columns: PerToken) -> tuple[list[Any], dict[str, np.ndarray]]:
        indices = self._outgoing[self._layout.cp_group(to)]
        layers = self.routed_layers(to)
        arrays = []
        for each in (self._batch.samples[index] for index in indices):
            routing = each.routing if self._role.replay_routing else None
            if routing is not None and len(layers) < routing.shape[1]:
                routing = routing[:, layers]
            images = each.images
            if images and self._layout.pp_rank(to) > 0:
                images = tuple(image.without_content() for image in images)
            arrays.append(
                {"ids": each.ids, "mask": each.mask, "routing": routing, "images": images}
            )
        if not (vars(columns) and self._is_last_stage(to)):
            return arrays, {}
        tokens = self._batch.tokens_of(indices)
        return arrays, {name: column[tokens].numpy() for name, column in vars(columns).items()}

    def return_outputs(self, outputs: Tensor) -> Tensor:
        """Send the model's outputs to the ranks that own their tokens. A collective.

        Returns the outputs for the tokens that this rank owns. Both are [outputs per token,
        tokens].
        """
        batch = self._batch
        layout = self._layout
        first_of_last_stage = (layout.pp - 1) * layout.tp * layout.dp
        width = layout.tp * layout.cp
        sources = {first_of_last_stage + dp * width: dp for dp in self._outgoing}
        sends = self._is_last_stage(batch.world.rank) and batch.world.rank % width == 0
        sizes = [int(batch.lengths[indices].sum()) for indices in self._incoming.values()]
        parts = dict(zip(self._incoming, outputs.split(sizes, 1), strict=True)) if sizes else {}
        received = batch.world.exchange(
            parts if sends else (), sources, lambda to: parts[to].numpy()
        )
        own = outputs.new_empty(len(outputs), len(batch.responses.run))
        for source, values in received.items():
            own[:, batch.tokens_of(self._outgoing[sources[source]])] = torch.from_numpy(values)
        return own
