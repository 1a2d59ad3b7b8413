"""Runs of different lengths in one flat tensor, so that nothing is ever padding."""

import torch
from torch import Tensor


class Ragged:
    """Describes a flat tensor as consecutive runs: tokens by response, or responses by group."""

    def __init__(self, lengths: Tensor, total: int | None = None) -> None:
        """Take the runs' lengths. On a GPU, giving their sum as `total` avoids a device sync."""
        self.lengths = lengths
        self.run = torch.repeat_interleave(lengths, output_size=total)  # each item's run

    def sum(self, items: Tensor) -> Tensor:
        return items.new_zeros(len(self.lengths)).index_add(0, self.run, items)

    def mean(self, items: Tensor) -> Tensor:
        return self.sum(items) / self.lengths.clamp(min=1)

    def spread(self, per_run: Tensor) -> Tensor:
        """Repeat each run's value once for each of its items."""
        return per_run[self.run]

    def first(self) -> Tensor:
        """Return, for each item, the index of the first item of its run."""
        return self.spread(self.lengths.cumsum(0) - self.lengths)

    def is_last(self) -> Tensor:
        return self.spread(self.lengths.cumsum(0) - 1) == torch.arange(len(self.run))

    def items_of(self, runs: Tensor) -> Tensor:
        """Return the indices of the items of these runs, in the order given."""
        chosen = Ragged(self.lengths[runs])
        starts = (self.lengths.cumsum(0) - self.lengths)[runs]
        return chosen.spread(starts) + torch.arange(len(chosen.run)) - chosen.first()

    def discounted_sums(self, items: Tensor, discount: float) -> Tensor:
        """Return x[t] + discount·x[t+1] + ... up to the end of each item's run."""
        sums, reach = items.clone(), 1  # it doubles, so this takes log2(length) passes
        while len(items) and reach < self.lengths.max():
            same_run = self.run[:-reach] == self.run[reach:]
            sums[:-reach] += torch.where(same_run, discount**reach * sums[reach:], 0)
            reach *= 2
        return sums
