"""Says how many prompts are in generation at once, and how stale their responses may become."""

from collections.abc import Sequence
from math import ceil, inf
from typing import NamedTuple

from hybrid3d.config import Config


class Schedule(NamedTuple):
    """How many groups are generated at once, how many must finish, and how stale they may get.

    A group is all the responses to one prompt. Synchronous training generates only the step's own
    groups, and allows no staleness.
    """

    per_round: int  # groups that one round of generation must finish
    in_flight: int  # groups that it works on
    max_lag: float  # steps that may finish between a group's first token and its update
    waits: bool  # for a group at that limit; else the group is dropped

    def count_due(self, lags: Sequence[int]) -> int:
        """Count the oldest groups that this step must finish, so that none will ever be too stale.

        `lags` has the steps finished since each group's first token was sampled, largest first.
        Each later step can take `per_round` groups.
        """
        if not self.waits or self.max_lag == inf:
            return 0
        later = (int(self.max_lag - lag) * self.per_round for lag in lags)
        return max([0, *(place - room for place, room in enumerate(later, 1))])


def schedule_of(config: Config) -> Schedule:
    """Return the prompts in flight and the staleness limit that the config's `trainer.v1` sets."""
    size, v1 = getattr(config.data, config.draw_size_key), config.trainer.v1
    if not config.partial_rollouts:
        return Schedule(size, size, 0, True)
    in_flight = size + ceil(size * v1.colocate_async.num_warmup_batches)
    max_lag = (v1.sampler.max_off_policy_threshold or inf) - 1
    return Schedule(size, in_flight, max_lag, v1.sampler.max_off_policy_strategy == "wait")
