"""Variable-length segments stored back to back in one flat tensor, without padding."""

import torch
from torch import Tensor


class Ragged:
    """Describes how a flat tensor divides into consecutive segments, and reduces over them.

    For example, each segment is one response's tokens, or one prompt's responses.
    """

    def __init__(self, lengths: Tensor, total: int | None = None) -> None:
        """Take each segment's length. On a GPU, giving their sum as `total` avoids a sync."""
        self.lengths = lengths
        self.run = torch.repeat_interleave(lengths, output_size=total)  # each item's run

    def sum(self, items: Tensor) -> Tensor:
        return items.new_zeros(len(self.lengths)).index_add(0, self.run, items)

    def mean(self, items: Tensor) -> Tensor:
        return self.sum(items) / self.lengths.clamp(min=1)

    def spread(self, per_run: Tensor) -> Tensor:
        """Expand one value per segment to one per element.

        For example, this repeats a response's score for each of its tokens.
        """
        if len(per_run) != len(self.lengths):
            raise ValueError(
                f"spread needs a value for each of {len(self.lengths)} runs, and got "
                f"{len(per_run)}; after `batch.select`, take the values of the selected responses"
            )
        return per_run[self.run]

    def first(self) -> Tensor:
        """Return, for each element of the flat tensor, the index at which its segment starts."""
        return self.spread(self.lengths.cumsum(0) - self.lengths)

    def is_last(self) -> Tensor:
        return self.spread(self.lengths.cumsum(0) - 1) == self._indices()

    def items_of(self, runs: Tensor) -> Tensor:
        """Return the flat indices of all elements of the segments `runs`, in the order given."""
        chosen = Ragged(self.lengths[runs])
        starts = (self.lengths.cumsum(0) - self.lengths)[runs]
        return chosen.spread(starts) + chosen._indices() - chosen.first()

    def _indices(self) -> Tensor:
        return torch.arange(len(self.run), device=self.run.device)

    def discounted_sums(self, items: Tensor, discount: float) -> Tensor:
        """Return x[t] + discount·x[t+1] + ... to the end of t's segment, where x is `items`."""
        sums = items.clone()
        reach = 1  # It doubles, so this takes log2(length) passes.
        while len(items) and reach < self.lengths.max():
            same_run = self.run[:-reach] == self.run[reach:]
            sums[:-reach] += torch.where(same_run, discount**reach * sums[reach:], 0)
            reach *= 2
        return sums
