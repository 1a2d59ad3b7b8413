"""Assigns trajectories to vLLM replicas and counts finished groups, through shared counters."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import groupby
from typing import NamedTuple


class Claims:
    """Tells one vLLM replica the indices of the trajectories that it should generate.

    As many as the replicas can run at once are assigned up front, with no communication. Replicas
    claim the rest a prompt's group at a time, from a shared counter, so each is started once.
    """

    def __init__(
        self,
        groups: Mapping[int, int],
        places: int,
        replica: int,
        replicas: int,
        add_to_counter: Callable[[int], int],
        whole_groups: bool = False,
    ) -> None:
        """Assign this replica its first trajectories, up to about `places` of them.

        A lone replica gets them all. `groups` maps each trajectory's index to its group, and
        `add_to_counter` adds to the shared counter and returns its new value. Without
        `whole_groups`, a group may be split so that the replicas start with equally many.
        """
        indices = list(groups)
        dealt = len(indices) if replicas == 1 else min(len(indices), places * replicas)
        if whole_groups:
            runs = _runs(indices, groups)
            dealt = len({groups[index] for index in indices[:dealt]})
            self.first = [index for run in runs[replica:dealt:replicas] for index in run]
            self._rest = runs[dealt:]
        else:
            # Neighbours go to different replicas, as sorted data has its long groups together.
            order = sorted(indices[:dealt], key=lambda index: groups[index] % replicas)
            self.first = order[dealt * replica // replicas : dealt * (replica + 1) // replicas]
            self._rest = _runs(indices[dealt:], groups)
        self._add = add_to_counter
        self.unclaimed = len(self._rest)  # groups, when this replica last claimed some

    @property
    def exhausted(self) -> bool:
        return self.unclaimed == 0

    def claim(self, room: int) -> list[int]:
        """Claim about `room` more trajectories, never splitting a group, and return their indices.

        There are fewer, or none, once the unclaimed trajectories run out.
        """
        if self.exhausted or not room:
            return []
        count = -(-room // len(self._rest[-1]))
        end = self._add(count)
        self.unclaimed = max(0, len(self._rest) - end)
        return [index for members in self._rest[end - count : end] for index in members]


def _runs(indices: Iterable[int], groups: Mapping[int, int]) -> list[list[int]]:
    return [list(members) for _, members in groupby(indices, groups.__getitem__)]


class Quota(NamedTuple):
    """Says when generation may stop early, leaving the other responses unfinished.

    All responses must have finished in `groups` more groups, and in every group listed in `due`.
    """

    groups: int
    due: Collection[int]


class Tally:
    """Counts, over all vLLM replicas, the groups all of whose responses have finished.

    Each group must be generated entirely on one replica.
    """

    def __init__(
        self, groups: Iterable[int], quota: Quota, add_to_counter: Callable[[str, int], int]
    ) -> None:
        """Start counting towards `quota`. `groups` gives each unfinished trajectory's group."""
        self._unfinished = Counter(groups)
        self._add = add_to_counter
        self.quota = quota
        self.whole = 0  # the job's finished groups, when this replica last asked

    def has_enough(self, ended: list[int]) -> bool:
        """Record newly finished trajectories, and return whether the job's quota is now met.

        `ended` gives the group of each trajectory that has just finished on this replica.
        """
        self._unfinished.subtract(ended)
        whole, (wanted, due) = {g for g in ended if not self._unfinished[g]}, self.quota
        all_due = not due or self._add("due", len(whole.intersection(due))) == len(due)
        self.whole = self._add("whole", len(whole))
        return self.whole >= wanted and all_due
