"""Running trajectories on all generation replicas at once."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Protocol

import numpy as np

from hybrid3d import progress
from hybrid3d.agents.runner import Runner
from hybrid3d.batch.trajectory import Status, Trajectory
from hybrid3d.batch.turn import Turn
from hybrid3d.data.prompts import Prompt
from hybrid3d.rollout.claims import Claims, Quota, Tally
from hybrid3d.rollout.episodes import Episodes
from hybrid3d.rollout.status import generation_details, responses_unit
from hybrid3d.vision.image import Images

if TYPE_CHECKING:
    from hybrid3d.rollout.vllm.engine import Engine

TAIL = 0.05  # the last responses of a replica, whose share of the time is reported
EPISODES_PER_PLACE = 2  # Some wait for tools, so a replica claims more than vLLM runs at once.
# Scoring's threads slow the engine's short last passes, so finished responses wait this long.
HOLD_S = 0.25

_runs = count()  # names each run's counters in the job's store


class Switch(Protocol):
    """A context inside which vLLM has its weights and its KV cache."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def take_metrics(self) -> dict[str, float]: ...


class Replicas:
    """Coordinates this rank's vLLM engine with the other replicas. Every method is a collective."""

    def __init__(self, engine: "Engine", switch: Switch, agents: Runner | None) -> None:
        """Only a replica's first rank has `agents`, and only if the job has any."""
        self.engine = engine
        self.switch = switch
        self._world = engine.settings.world
        self._layout = engine.settings.layout
        self._replica = self._layout.replica_index(self._world.rank)
        self._ranks = self._layout.groups()[self._replica]
        self.episodes = Episodes(agents, engine, self._ranks)
        self._single_turns: dict[Turn, Trajectory] = {}  # in the engine, and of no episode
        self._waited = 0.0
        self._tail_share = 0.0
        self._tokens: Counter[int] = Counter()  # sampled, by replica

    def run(
        self,
        trajectories: Sequence[Trajectory],
        temperature: float,
        version: int,
        on_finished: Callable[[list[Trajectory]], None],
        quota: Quota | None = None,
    ) -> None:
        """Switch to generation, generate the trajectories' responses, and switch back.

        Without a `quota`, all of them are finished. With one, the rest are interrupted once it is
        met, and a later call continues them on the same replica, whose ranks keep their tokens.
        Each trajectory gets one rank of its replica as its owner, which passes it to `on_finished`
        soon after it ends. Afterwards all ranks know its owner and its length.
        """
        lengths_before = [each.length for each in trajectories]
        prompts_before = [each.prompt for each in trajectories]
        with (
            self.switch,
            self.engine.generating(temperature, version),
            progress.phase("gen", responses_unit(self._layout.replicas)) as shown,
        ):
            own, last = self._generate(trajectories, version, on_finished, quota, shown)
        for turn, trajectory in self._single_turns.items():  # The engine has aborted these.
            trajectory.take_turn(turn)
        self._single_turns.clear()
        on_finished(last)
        finished = time.perf_counter()
        with progress.phase(progress.OTHER_RANKS):
            everyone = self._world.gather({index: each.progress for each, index in own.items()})
        self._waited += time.perf_counter() - finished
        for owner, share in enumerate(everyone):
            for index, reached in share.items():
                each = trajectories[index]
                each.progress = reached
                each.owner = owner
                if each not in own:
                    each.routing = None
                self._tokens[self.replica_of(each)] += each.length - lengths_before[index]
        if any(prompt.agent for prompt in prompts_before):
            self._share_episodes(trajectories, own, prompts_before)

    def _share_episodes(
        self, trajectories: Sequence[Trajectory], own: dict[Trajectory, int], prompts: list[Prompt]
    ) -> None:
        """Tell all ranks the finished episodes' facts, and any prompts that agents chose."""
        found = {}
        distinct: dict[bytes, bytes] = {}  # Pickle sends a repeated object once.
        for each, index in own.items():
            ids = b""
            images: Images = ()
            if each.prompt is not prompts[index]:
                ids = each.prompt.ids.tobytes()
                images = tuple(image.without_content() for image in each.prompt.images)
            found[index] = each.episode, distinct.setdefault(ids, ids), images
        for share in self._world.gather(found):
            for index, (episode, ids, images) in share.items():
                each = trajectories[index]
                each.episode = episode
                if ids:
                    each.prompt = prompts[index]._replace(
                        ids=np.frombuffer(ids, np.int32),
                        images=each.prompt.images if each in own else images,  # with their bytes
                    )

    @property
    def places(self) -> int:
        """The number of trajectories that all replicas together can generate at once."""
        return self.engine.settings.max_sequences * self._layout.replicas

    def replica_of(self, trajectory: Trajectory) -> int:
        return self._layout.replica_index(trajectory.owner)

    def _generate(
        self,
        trajectories: Sequence[Trajectory],
        version: int,
        on_finished: Callable[[list[Trajectory]], None],
        quota: Quota | None,
        shown: progress.Phase,
    ) -> tuple[dict[Trajectory, int], list[Trajectory]]:
        """Feed this replica's engine until all trajectories finish or the quota is met.

        Returns the trajectories that this rank owns, each mapped to its index in `trajectories`,
        and the finished ones that `on_finished` has not had yet.
        """
        engine = self.engine
        add = partial(self._add_to_counter, next(_runs))
        new, claims = self._deal(trajectories, partial(add, "claimed"), quota is not None)
        tally = quota and Tally((each.group for each in trajectories), quota, add)
        own: dict[Trajectory, int] = {}
        started = 0
        start = time.perf_counter()
        tail_start = start
        held_since = start
        held: list[Trajectory] = []
        episodes = self.episodes
        episodes.begin_switch(trajectories)
        shown.details = generation_details(
            shown, engine.count_sampled_tokens, claims, tally, episodes
        )
        while new or engine.unfinished or episodes.running:
            for index in new:
                each = trajectories[index]
                if self._owner(each, started) == self._world.rank:
                    own[each] = index
                self._start(each, index, version)
                started += 1
            shown.total = started
            in_tail = (
                claims.exhausted and max(engine.unfinished, len(episodes.running)) <= TAIL * started
            )
            ended = self._advance(trajectories)
            shown.done += len(ended)
            for each in ended:
                if each not in own:
                    each.drop_tokens()
            if not held:
                held_since = time.perf_counter()
            held += [each for each in ended if each in own]
            if time.perf_counter() - held_since > HOLD_S:
                on_finished(held)
                held = []
            if not in_tail:
                tail_start = time.perf_counter()
            if tally and tally.has_enough([each.group for each in ended]):
                break
            full = len(episodes.running) >= EPISODES_PER_PLACE * engine.settings.max_sequences
            new = claims.claim(0 if full else engine.room())
        end = time.perf_counter()
        self._tail_share = (end - tail_start) / (end - start) if started else 0.0
        return own, held

    def _owner(self, trajectory: Trajectory, started: int) -> int:
        """Return the rank that keeps a trajectory's tokens. A replica's ranks take turns."""
        if trajectory.status is Status.STARTED:
            return trajectory.owner
        if trajectory.prompt.agent:
            return self._ranks[0]
        return self._ranks[started % len(self._ranks)]

    def _start(self, trajectory: Trajectory, index: int, version: int) -> None:
        if trajectory.prompt.agent:
            self.episodes.start(trajectory, index, version)
            return
        turn = trajectory.as_turn()
        self._single_turns[turn] = trajectory
        self.engine.submit(turn)

    def _advance(self, trajectories: Sequence[Trajectory]) -> list[Trajectory]:
        """Make one pass of the engine, and return the trajectories that have finished."""
        engine = self.engine
        busy = bool(engine.unfinished) or engine.run_dummy_batch()
        ended = engine.step() if engine.unfinished else []
        finished = []
        for turn in ended:
            if trajectory := self._single_turns.pop(turn, None):
                trajectory.take_turn(turn)
                finished.append(trajectory)
            else:
                self.episodes.hand_back(turn)
        return finished + self.episodes.advance(trajectories, busy)

    def _deal(
        self, trajectories: Sequence[Trajectory], add: Callable[[int], int], whole_groups: bool
    ) -> tuple[list[int], Claims]:
        """Return the indices that this replica starts with, and the `Claims` for getting more.

        The groups that it left unfinished earlier come first, and then new ones.
        """
        interrupted = (each for each in trajectories if each.status is Status.STARTED)
        homes = {each.group: self.replica_of(each) for each in interrupted}
        kept = [i for i, each in enumerate(trajectories) if homes.get(each.group) == self._replica]
        fresh = {i: each.group for i, each in enumerate(trajectories) if each.group not in homes}
        places = self.engine.settings.max_sequences
        replicas = self._layout.replicas
        free = max(0, places - (len(trajectories) - len(fresh)) // replicas)
        claims = Claims(fresh, free, self._replica, replicas, add, whole_groups)
        return kept + claims.first or claims.claim(places), claims

    def _add_to_counter(self, run: int, name: str, amount: int) -> int:
        """Add to a counter in the job's store, once for the replica, and return its new value."""
        world = self._world
        first, *others = self._ranks
        if world.rank != first:
            return world.exchange((), [first], int)[first]
        value = world.store.add(f"generation/{run}/{name}", amount)
        world.exchange(others, (), lambda _: value)
        return value

    def take_metrics(self) -> dict[str, float]:
        """Return the generation metrics since the last call, each the maximum over the ranks."""
        own = self.switch.take_metrics() | self.engine.take_metrics()
        own["rollout/tail_share"] = self._tail_share
        own["timing_s/wait_for_slowest_replica"] = self._waited
        busiest = max(self._tokens.values(), default=0)
        own["rollout/busiest_replica_share"] = busiest / (self._tokens.total() or 1)
        self._waited = 0.0
        self._tokens.clear()
        everyone = self._world.gather(own)
        names = dict.fromkeys(name for metrics in everyone for name in metrics)
        return {name: max(each[name] for each in everyone if name in each) for name in names}
