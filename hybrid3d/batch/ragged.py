"""Runs of different lengths in one flat tensor, so that nothing is ever padding."""

import torch
from torch import Tensor


class Ragged:
    """The runs' lengths: tokens per response, or responses per group."""

    def __init__(self, lengths: Tensor, total: int | None = None) -> None:
        """On a GPU, giving their sum as `total` saves waiting for it."""
        self.lengths = lengths
        self.run = torch.repeat_interleave(lengths, output_size=total)  # of each item

    def sum(self, items: Tensor) -> Tensor:
        return items.new_zeros(len(self.lengths)).index_add(0, self.run, items)

    def mean(self, items: Tensor) -> Tensor:
        return self.sum(items) / self.lengths.clamp(min=1)

    def spread(self, per_run: Tensor) -> Tensor:
        """Each run's value, for each of its items."""
        return per_run[self.run]

    def first(self) -> Tensor:
        """For each item, the index of its run's first."""
        return self.spread(self.lengths.cumsum(0) - self.lengths)

    def is_last(self) -> Tensor:
        return self.spread(self.lengths.cumsum(0) - 1) == torch.arange(len(self.run))

    def items_of(self, runs: Tensor) -> Tensor:
        """The indices of these runs' items, in the order given."""
        chosen = Ragged(self.lengths[runs])
        starts = (self.lengths.cumsum(0) - self.lengths)[runs]
        return chosen.spread(starts) + torch.arange(len(chosen.run)) - chosen.first()

    def discounted_sums(self, items: Tensor, discount: float) -> Tensor:
        """x[t] + discount·x[t+1] + ... up to the run's end, in log2(length) passes."""
        sums, reach = items.clone(), 1
        while len(items) and reach < self.lengths.max():
            same_run = self.run[:-reach] == self.run[reach:]
            sums[:-reach] += torch.where(same_run, discount**reach * sums[reach:], 0)
            reach *= 2
        return sums
