"""Sharing out trajectories among the generation replicas, without a driver."""

from collections.abc import Callable, Sequence
from itertools import groupby


class Claims:
    """Tells one replica which trajectories to start, by their indices.

    As many as the replicas have places for are dealt out at once, with no communication. Replicas
    claim the rest a group at a time, from a counter that they share, so each is started once.
    """

    def __init__(
        self,
        groups: Sequence[int],
        places: int,
        replica: int,
        replicas: int,
        add_to_counter: Callable[[int], int],
    ) -> None:
        """`groups` has each trajectory's group. `add_to_counter` returns the count after adding."""
        dealt = len(groups) if replicas == 1 else min(len(groups), places * replicas)
        # Neighbouring groups go to different replicas, as sorted data has its long ones together.
        order = sorted(range(dealt), key=lambda index: groups[index] % replicas)
        self.first = order[dealt * replica // replicas : dealt * (replica + 1) // replicas]
        rest = groupby(range(dealt, len(groups)), groups.__getitem__)
        self._rest, self._add = [list(members) for _, members in rest], add_to_counter
        self.exhausted = not self._rest

    def claim(self, room: int) -> list[int]:
        """Claim about `room` more trajectories, in whole groups, or fewer if none are left."""
        if self.exhausted or not room:
            return []
        count = -(-room // len(self._rest[-1]))
        end = self._add(count)
        self.exhausted = end >= len(self._rest)
        return [index for members in self._rest[end - count : end] for index in members]
