"""A step's trajectories, whose metadata is on every rank and whose tokens are distributed."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid3d.batch.ragged import Ragged
from hybrid3d.batch.segments import split
from hybrid3d.batch.trajectory import NO_TOKENS, Trajectory
from hybrid3d.parallel_state.world import World


class PerToken(SimpleNamespace):
    """Named flat tensors ("columns") with one value per trained token, response after response.

    A step adds these columns as it goes on. A user's own loop may add others.
    """

    rollout_log_probs: Tensor
    old_log_probs: Tensor
    entropy: Tensor
    sum_pi_squared: Tensor
    ref_log_probs: Tensor
    teacher_log_probs: Tensor
    teacher_ids: Tensor  # [tokens, k]: the teacher's top k, of which the actor gives log-probs too
    teacher_top_log_probs: Tensor  # [tokens, k]
    values: Tensor
    rewards: Tensor
    advantages: Tensor
    returns: Tensor
    weights: Tensor  # of each token in its mini-batch's loss; see `aggregation_weights`
    policy_weights: Tensor  # the same for the policy term, which may be aggregated differently

    def map(self, function: Callable[[Tensor], Tensor]) -> "PerToken":
        """Return a new `PerToken` with `function` applied to each per-token tensor."""
        return PerToken(**{name: function(column) for name, column in vars(self).items()})


class Summary(NamedTuple):
    """Statistics of a per-token value, over the tokens of all ranks."""

    sum: float
    mean: float
    min: float
    max: float


class Batch:
    """Holds a step's responses, and per-token tensors such as their log-probs and advantages.

    All ranks have the same list of trajectories, but each has only the tokens of those it owns.
    Per-response tensors cover the whole batch. Per-token tensors cover this rank's trained tokens,
    and are on the CPU. No result depends on which rank owns a trajectory.
    """

    def __init__(
        self, trajectories: list[Trajectory], world: World, tokens: PerToken | None = None
    ) -> None:
        self.trajectories, self.world, self.tokens = trajectories, world, tokens or PerToken()
        # Groups are numbered from 0. A part of a batch keeps the count of the whole.
        self.num_prompts = max((each.group + 1 for each in trajectories), default=0)

    @classmethod
    def of(cls, trajectories: list[Trajectory], world: World) -> "Batch":
        """Make a batch whose only per-token tensor is `rollout_log_probs`, as vLLM gave them."""
        batch = cls(trajectories, world)
        own = [NO_TOKENS, *(trajectories[index].tokens for index in batch.own)]
        log_probs = np.concatenate([tokens.log_probs[tokens.mask] for tokens in own])
        batch.tokens.rollout_log_probs = torch.from_numpy(log_probs)
        return batch

    def __len__(self) -> int:
        return len(self.trajectories)

    @cached_property
    def own(self) -> list[int]:
        """The indices of the trajectories whose tokens are on this rank."""
        return [i for i, each in enumerate(self.trajectories) if each.owner == self.world.rank]

    @cached_property
    def lengths(self) -> Tensor:
        """The number of trained tokens in each response, whichever rank owns it."""
        return torch.tensor([each.trained_length for each in self.trajectories], dtype=torch.int64)

    @cached_property
    def responses(self) -> Ragged:
        """The division of this rank's tokens by response. Other ranks' responses are empty."""
        lengths = torch.zeros_like(self.lengths)
        lengths[self.own] = self.lengths[self.own]
        return Ragged(lengths)

    @cached_property
    def groups(self) -> Ragged:
        """The division of the batch's responses into groups, one for each prompt."""
        runs = groupby(each.group for each in self.trajectories)
        return Ragged(torch.tensor([len(list(members)) for _, members in runs], dtype=torch.int64))

    @property
    def scores(self) -> Tensor:
        return torch.tensor([each.score for each in self.trajectories], dtype=torch.float64)

    def tokens_of(self, indices: Sequence[int]) -> Tensor:
        """Return where the tokens of these responses lie in this rank's per-token tensors."""
        return self.responses.items_of(torch.as_tensor(indices, dtype=torch.int64))

    def select(self, indices: Sequence[int] | Tensor) -> "Batch":
        """Return a batch of the responses that `indices` lists or masks, with their columns."""
        if (chosen := torch.as_tensor(indices)).dtype == torch.bool:  # a flag for each response
            chosen = torch.arange(len(self))[chosen]
        tokens = self.tokens_of(indices := chosen.tolist())
        trajectories = [self.trajectories[index] for index in indices]
        part = Batch(trajectories, self.world, self.tokens.map(lambda column: column[tokens]))
        part.num_prompts = self.num_prompts
        return part

    def by_segment(self) -> "Batch":
        """Return the same tokens, with a response for each sequence that the model is run on."""
        if not any(each.episode and each.episode.segments for each in self.trajectories):
            return self
        sequences = [part for each in self.trajectories for part in split(each)]
        return Batch(sequences, self.world, self.tokens)

    def with_columns(self, columns: Mapping[str, Tensor]) -> "Batch":
        """Return the same responses with more per-token tensors, which carry no gradient."""
        tokens, expected = PerToken(**vars(self.tokens)), (len(self.responses.run),)
        for name, column in columns.items():
            if (column := torch.as_tensor(column)).shape != expected:
                raise ValueError(
                    f"`{name}` has the shape {tuple(column.shape)}, not {expected} as this rank's "
                    "tokens do; `batch.responses.spread` turns values per response into that"
                )
            setattr(tokens, name, column.detach().cpu())
        batch = Batch(self.trajectories, self.world, tokens)
        batch.num_prompts = self.num_prompts
        return batch

    def sum_per_response(self, values: Tensor) -> Tensor:
        """Add up a per-token tensor for each response of the whole batch. A collective."""
        return self.world.sum(self.responses.sum(values.double()))

    def summarize(self, columns: Mapping[str, Tensor]) -> dict[str, Summary]:
        """Compute statistics of per-token tensors over all ranks. A collective."""
        own = {
            name: (
                self.responses.sum(x.double())[self.own].tolist(),
                x.min().item(),
                x.max().item(),
            )
            for name, x in columns.items()
            if len(x)
        }
        everyone, summaries = self.world.gather(own), {}
        for name in dict.fromkeys(name for each in everyone for name in each):
            sums, least, most = zip(*(each[name] for each in everyone if name in each), strict=True)
            total = float(np.sort(np.concatenate(sums)).sum())  # in an order that owners do not set
            extremes = (math.nan,) * 2 if math.isnan(total) else (min(least), max(most))
            summaries[name] = Summary(total, total / int(self.lengths.sum()), *map(float, extremes))
        return summaries
