"""A batch of samples, whose sizes are on every rank and whose tokens are distributed."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import groupby
from types import SimpleNamespace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hybrid3d.batch.ragged import Ragged
from hybrid3d.batch.sample import Sample
from hybrid3d.parallel_state.world import World


class PerToken(SimpleNamespace):
    """Named flat tensors ("columns") with one value per trained token, response after response."""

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
    """Holds responses, and per-token tensors such as their log-probs and advantages.

    A response counts as one in a loss's mean. It is one sample, or an episode's several. A group's
    responses are neighbours, and share an optimizer step.

    All ranks have the same list of samples, but each needs only the tokens of those it owns.
    Per-response tensors cover the whole batch. Per-token tensors cover this rank's trained tokens,
    and are on the CPU. No result depends on which rank owns a response.
    """

    def __init__(self, responses: list[list[Sample]], group_ids: list[int], world: World) -> None:
        self._samples_by_response = responses
        self.group_ids = group_ids  # of each response
        self.world = world
        self.tokens = PerToken()
        # Groups are numbered from 0. A part of a batch keeps the count of the whole.
        self.num_groups = max(group_ids, default=-1) + 1

    def __len__(self) -> int:
        return len(self._samples_by_response)

    @cached_property
    def samples(self) -> list[Sample]:
        return [sample for response in self._samples_by_response for sample in response]

    @cached_property
    def own(self) -> list[int]:
        """The indices of the responses whose tokens are on this rank."""
        owners = (response[0].owner for response in self._samples_by_response)
        return [index for index, owner in enumerate(owners) if owner == self.world.rank]

    @cached_property
    def lengths(self) -> Tensor:
        """The number of trained tokens in each response, whichever rank owns it."""
        lengths = [sum(s.num_outputs for s in response) for response in self._samples_by_response]
        return torch.tensor(lengths, dtype=torch.int64)

    @cached_property
    def responses(self) -> Ragged:
        """The division of this rank's tokens by response. Other ranks' responses are empty."""
        lengths = torch.zeros_like(self.lengths)
        lengths[self.own] = self.lengths[self.own]
        return Ragged(lengths)

    @cached_property
    def groups(self) -> Ragged:
        """The division of the batch's responses into groups."""
        sizes = [len(list(members)) for _, members in groupby(self.group_ids)]
        if len(sizes) > len(set(self.group_ids)):
            raise ValueError(
                "a group's responses are no longer neighbours; give `select` sorted indices"
            )
        return Ragged(torch.tensor(sizes, dtype=torch.int64))

    @property
    def num_tokens(self) -> int:
        """The number of this rank's trained tokens, which is the length of each column."""
        return len(self.responses.run)

    def tokens_of(self, indices: Sequence[int]) -> Tensor:
        """Return where the tokens of these responses lie in this rank's per-token tensors."""
        return self.responses.items_of(torch.as_tensor(indices, dtype=torch.int64))

    def select(self, indices: Sequence[int] | Tensor) -> Self:
        """Return a batch of the responses that `indices` lists or masks, with their columns."""
        chosen = torch.as_tensor(indices)
        if chosen.dtype == torch.bool:
            chosen = torch.arange(len(self))[chosen]
        indices = chosen.tolist()
        places = self.tokens_of(indices)
        part = self._part(indices)
        part.tokens = self._checked(vars(self.tokens)).map(lambda column: column[places])
        part.num_groups = self.num_groups
        return part

    def _part(self, indices: list[int]) -> Self:
        responses = [self._samples_by_response[index] for index in indices]
        return type(self)(responses, [self.group_ids[index] for index in indices], self.world)

    def by_sample(self) -> "Batch":
        """Return the same tokens, with a response for each sample, as a loss sees them."""
        if len(self.samples) == len(self):
            return self
        group_ids = []
        for group, response in zip(self.group_ids, self._samples_by_response, strict=True):
            group_ids += [group] * len(response)
        batch = Batch([[sample] for sample in self.samples], group_ids, self.world)
        batch.tokens = self.tokens
        return batch

    def with_columns(self, columns: Mapping[str, Tensor]) -> Self:
        """Return the same responses with more per-token tensors, which carry no gradient."""
        batch = copy(self)
        batch.tokens = self._checked({**vars(self.tokens), **columns})
        return batch

    def _checked(self, columns: Mapping[str, Tensor]) -> PerToken:
        """Return the columns on the CPU, and refuse any that is not of this rank's tokens."""
        expected = (self.num_tokens,)
        checked = PerToken()
        for name, given in columns.items():
            column = torch.as_tensor(given)
            if column.shape[:1] != expected:
                raise ValueError(
                    f"`{name}` has the shape {tuple(column.shape)}, not {expected} as this rank's "
                    "tokens do; `batch.responses.spread` turns values per response into that"
                )
            setattr(checked, name, column.detach().cpu())
        return checked

    def check_same_on_all_ranks(self) -> None:
        """Raise if the ranks have selected different responses. A collective."""
        sizes = [(each.owner, each.length, each.num_outputs) for each in self.samples]
        if not self.world.agrees_on(hash((*sizes, *self.group_ids))):
            raise ValueError("the ranks have different batches; each must give `select` the same")

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        """Add up the tensors that the ranks give, which have one shape. A collective."""
        return self.world.sum(values.clone())

    def sum_per_response(self, values: Tensor) -> Tensor:
        """Add up a per-token tensor for each response of the whole batch. A collective."""
        return self.sum_over_ranks(self.responses.sum(values.double()))

    def on_rank0(
        self, function: Callable[[PerToken], Mapping[str, Tensor]], **columns: Tensor
    ) -> PerToken:
        """Call a function on rank 0 with all ranks' tokens of the columns. A collective.

        Its input also has `responses`. Each rank gets its part of the columns that it returns.
        """
        whole = self.gather_on_rank0(self._checked(columns))
        shares: list[dict[str, np.ndarray]] = []

        def call() -> None:
            responses = Ragged(self.lengths)
            found = function(PerToken(**vars(whole), responses=responses))
            arrays = {name: column.detach().numpy() for name, column in found.items()}
            for name, array in arrays.items():
                if array.shape[:1] != responses.run.shape:
                    raise ValueError(f"`{name}` must have an item for each token of the batch")
            owners = torch.tensor([each[0].owner for each in self._samples_by_response])
            for rank in range(self.world.size):
                places = responses.items_of((owners == rank).nonzero().flatten()).numpy()
                shares.append({name: array[places] for name, array in arrays.items()})

        self.world.broadcast_from_rank0(call)
        received = self.world.exchange(range(len(shares)), [0], shares.__getitem__)
        return PerToken(**{name: torch.from_numpy(array) for name, array in received[0].items()})

    def gather_on_rank0(self, columns: PerToken) -> PerToken:
        """Return the columns of all ranks' tokens on rank 0, and none elsewhere. A collective."""
        arrays = {name: column.numpy() for name, column in vars(columns).items()}
        shares = self.world.gather_on_rank0((self.own, arrays))
        if not shares:
            return PerToken()
        responses = Ragged(self.lengths)
        whole = columns.map(lambda own: own.new_empty(len(responses.run), *own.shape[1:]))
        for indices, arrays in shares:
            places = responses.items_of(torch.tensor(indices, dtype=torch.int64))
            for name, array in arrays.items():
                getattr(whole, name)[places] = torch.from_numpy(array)
        return whole

    def summarize(self, columns: Mapping[str, Tensor]) -> dict[str, Summary]:
        """Compute statistics of per-token tensors over all ranks. A collective."""
        own = {}
        for name, column in columns.items():
            if len(column):
                per_response = self.responses.sum(column.double())[self.own].tolist()
                own[name] = per_response, column.min().item(), column.max().item()
        everyone = self.world.gather(own)
        count = int(self.lengths.sum())
        summaries = {}
        for name in dict.fromkeys(name for each in everyone for name in each):
            sums, least, most = zip(*(each[name] for each in everyone if name in each), strict=True)
            total = float(np.sort(np.concatenate(sums)).sum())  # in an order that owners do not set
            if math.isnan(total):
                summaries[name] = Summary(math.nan, math.nan, math.nan, math.nan)
            else:
                summaries[name] = Summary(total, total / count, float(min(least)), float(max(most)))
        return summaries
