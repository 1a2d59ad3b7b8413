"""Running trajectories to their end on all generation replicas."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Protocol

from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.rollout.claims import Claims

if TYPE_CHECKING:
    from hybrid3d.rollout.engine import Engine

TAIL = 0.05  # the last responses of a replica, whose share of the time is reported

_runs = count()  # names each run's counter in the job's store


class Switch(Protocol):
    """A context inside which vLLM has its weights and its KV cache."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def take_metrics(self) -> dict[str, float]: ...


class Replicas:
    """This rank's part in generation. Every method is a collective."""

    def __init__(self, engine: "Engine", switch: Switch) -> None:
        self.engine, self.switch = engine, switch
        self._world, self._layout = engine.settings.world, engine.settings.layout
        self._replica = self._layout.replica_index(self._world.rank)
        self._ranks = self._layout.groups()[self._replica]
        self._waited = self._tail_share = 0.0
        self._tokens: Counter[int] = Counter()  # sampled, by replica

    def run(
        self,
        trajectories: Sequence[Trajectory],
        temperature: float,
        version: int,
        on_finished: Callable[[Trajectory], None],
    ) -> None:
        """Switch to generation, finish every trajectory on some replica, and switch back.

        Each gets one rank of its replica as its owner, which calls `on_finished` as soon as it
        ends. Afterwards all ranks know its owner and its length.
        """
        with self.switch, self.engine.generating(temperature, version):
            own = self._generate(trajectories, on_finished)
        finished = time.perf_counter()
        facts = {i: (t.length, t.trained_length, t.version, t.finish_reason) for i, t in own}
        everyone = self._world.gather(facts)
        self._waited += time.perf_counter() - finished
        for owner, share in enumerate(everyone):
            for index, values in share.items():
                each = trajectories[index]
                each.length, each.trained_length, each.version, each.finish_reason = values
                each.owner = owner
                self._tokens[self._layout.replica_index(owner)] += each.length

    def _generate(
        self, trajectories: Sequence[Trajectory], on_finished: Callable[[Trajectory], None]
    ) -> list[tuple[int, Trajectory]]:
        """Keep this replica's engine full while there is work, and list what this rank owns."""
        engine, groups = self.engine, [each.group for each in trajectories]
        add = partial(self._add_to_counter, f"claims/{next(_runs)}")
        sizes = engine.settings.max_sequences, self._replica, self._layout.replicas
        claims = Claims(groups, *sizes, add)
        own: dict[Trajectory, int] = {}
        new, started = claims.first, 0
        start = tail_start = time.perf_counter()
        while new or engine.unfinished:
            for index in new:
                engine.submit(trajectories[index])
                if self._ranks[started % len(self._ranks)] == self._world.rank:
                    own[trajectories[index]] = index
                started += 1
            in_tail = claims.exhausted and engine.unfinished <= TAIL * started
            for trajectory in engine.step():
                on_finished(trajectory) if trajectory in own else trajectory.drop_tokens()
            tail_start = tail_start if in_tail else time.perf_counter()
            new = claims.claim(engine.room())
        end = time.perf_counter()
        self._tail_share = (end - tail_start) / (end - start) if started else 0.0
        return [(index, trajectory) for trajectory, index in own.items()]

    def _add_to_counter(self, key: str, amount: int) -> int:
        """Add to a counter in the job's store, once for the replica, and return its new value."""
        world, (first, *others) = self._world, self._ranks
        if world.rank != first:
            return world.exchange((), [first], int)[first]
        value = world.store.add(key, amount)
        world.exchange(others, (), lambda _: value)
        return value

    def take_metrics(self) -> dict[str, float]:
        """Return the figures of generation since the last call. Each is the worst rank's."""
        own = self.switch.take_metrics() | self.engine.take_metrics()
        own["rollout/tail_share"] = self._tail_share
        own["timing_s/wait_for_slowest_replica"], self._waited = self._waited, 0.0
        tokens, self._tokens = self._tokens, Counter()
        own["rollout/busiest_replica_share"] = max(tokens.values(), default=0) / (
            tokens.total() or 1
        )
        everyone = self._world.gather(own)
        return {name: max(metrics[name] for metrics in everyone) for name in own}
