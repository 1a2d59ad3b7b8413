"""Sharing out trajectories among the generation replicas, and counting them, without a driver."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import groupby
from typing import NamedTuple


class Claims:
    """Tells one replica which trajectories to start, by their indices.

    As many as the replicas have places for are dealt out at once, with no communication. Replicas
    claim the rest a group at a time, from a counter that they share, so each is started once.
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
        """`groups` maps each index to its group. `add_to_counter` returns the count after adding.

        Without `whole_groups`, the deal may split a group to give the replicas equal shares.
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
        self._add, self.exhausted = add_to_counter, not self._rest

    def claim(self, room: int) -> list[int]:
        """Claim about `room` more trajectories, in whole groups, or fewer if none are left."""
        if self.exhausted or not room:
            return []
        count = -(-room // len(self._rest[-1]))
        end = self._add(count)
        self.exhausted = end >= len(self._rest)
        return [index for members in self._rest[end - count : end] for index in members]


def _runs(indices: Iterable[int], groups: Mapping[int, int]) -> list[list[int]]:
    return [list(members) for _, members in groupby(indices, groups.__getitem__)]


class Quota(NamedTuple):
    """Generation may stop once `groups` more groups are whole, and all those in `due` are."""

    groups: int
    due: Collection[int]


class Tally:
    """Counts whole groups over all replicas, each of which has all of a group or none of it."""

    def __init__(
        self, groups: Iterable[int], quota: Quota, add_to_counter: Callable[[str, int], int]
    ) -> None:
        """`groups` has the group of each unfinished trajectory."""
        self._unfinished, self._quota, self._add = Counter(groups), quota, add_to_counter

    def has_enough(self, ended: list[int]) -> bool:
        """Count the groups of this replica's newly ended trajectories, and check the quota."""
        self._unfinished.subtract(ended)
        whole, (wanted, due) = {g for g in ended if not self._unfinished[g]}, self._quota
        all_due = not due or self._add("due", len(whole.intersection(due))) == len(due)
        return self._add("whole", len(whole)) >= wanted and all_due
