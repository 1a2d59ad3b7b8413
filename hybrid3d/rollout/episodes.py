"""Passes the turns of a replica's agent episodes to vLLM, on all ranks of the replica."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hybrid3d.agents.runner import Ended, Runner, Turn
from hybrid3d.batch.trajectory import Trajectory

if TYPE_CHECKING:
    from hybrid3d.rollout.vllm.engine import Engine

IDLE_WAIT_S = 0.05  # for an episode, before the replica looks at the job's counters again
RESULT_FIELDS = "prompt", "progress", "episode", "tokens", "routing", "text", "extra_fields"


class Episodes:
    """Keeps a replica's unfinished episodes, also from one step to the next.

    Only the replica's first rank has a `Runner`, so a tool runs once. It tells the other ranks of
    each turn, and all of them make the same calls of their engines.
    """

    def __init__(self, runner: Runner | None, engine: "Engine", ranks: Sequence[int]) -> None:
        self._runner, self._engine, self._ranks = runner, engine, ranks
        self._turns: dict[Trajectory, list[Trajectory]] = {}  # the unfinished ones, by episode
        self._episode_of: dict[Trajectory, Trajectory] = {}
        self._requests: dict[Trajectory, Turn] = {}  # on the first rank, by turn
        self._held: list[Turn | Ended] = []  # of episodes that are not running now
        self.running: dict[Trajectory, int] = {}  # in this switch, with their indices in it

    def start(self, slot: Trajectory, index: int, version: int) -> None:
        """Start an episode, or go on with one that an earlier switch interrupted."""
        self.running[slot] = index
        if slot not in self._turns:
            self._turns[slot] = []
            # Its tokens come at its end. Until then it counts as begun under these weights.
            slot.length, slot.version, slot.last_version = 1, version, version
            if self._runner:
                self._runner.start(slot, f"{version}-{slot.group}")
        for turn in self._turns[slot]:
            self._engine.submit(turn)

    def cancel(self, slot: Trajectory) -> None:
        """Forget an episode, if this replica has it. Its turns must not be in the engine."""
        for turn in self._turns.pop(slot, []):
            del self._episode_of[turn]
            self._requests.pop(turn, None)
        self._held = [event for event in self._held if event.slot is not slot]
        if self._runner:
            self._runner.cancel(slot)

    def count_waiting(self) -> int:
        """Count the running episodes that have no turn in the engine. Any thread may call this."""
        return sum(not self._turns.get(slot) for slot in list(self.running))

    def advance(
        self, ended: list[Trajectory], slots: Sequence[Trajectory], busy: bool
    ) -> list[Trajectory]:
        """Hand finished turns back to their episodes, and submit the turns that are asked for.

        `ended` is what the engine has just finished, and `slots` are this switch's trajectories.
        Returns those of them that are now finished, whether episodes or single responses. If
        the engine is not `busy`, this waits briefly for news of an episode.
        """
        finished = [each for each in ended if each not in self._episode_of]
        for sampled in (each for each in ended if each in self._episode_of):
            self._turns[self._episode_of.pop(sampled)].remove(sampled)
            if request := self._requests.pop(sampled, None):
                request.sampled.set_result(None)
        if not self.running:
            return finished
        for index, turn in self._news(slots, wait=not busy):
            if turn:
                self._turns[slots[index]].append(turn)
                self._episode_of[turn] = slots[index]
                self._engine.submit(turn)
            else:
                if abandoned := self._turns[slots[index]]:
                    self._engine.abort(abandoned)
                self.cancel(slots[index])
                del self.running[slots[index]]
                finished.append(slots[index])
        return finished

    def _news(self, slots: Sequence[Trajectory], wait: bool) -> list[tuple[int, Trajectory | None]]:
        """Return, on all ranks, each episode's index with its new turn, or None if it has ended."""
        world, (first, *others) = self._engine.settings.world, self._ranks
        world.watchdog.beat()  # Episodes have time limits of their own.
        if not self._runner:
            return [
                (index, turn and Trajectory(slots[index].prompt._replace(ids=turn[0]), 0, turn[1]))
                for index, turn in world.exchange((), [first], lambda _: list[Any]())[first]
            ]
        news = self._take_events(self._runner, IDLE_WAIT_S * wait)
        message = [(index, turn and (turn.prompt.ids, turn.sampling)) for index, turn in news]
        world.exchange(others, (), lambda _: message)
        return news

    def _take_events(self, runner: Runner, wait_s: float) -> list[tuple[int, Trajectory | None]]:
        events, self._held = self._held + runner.take_events(wait_s), []
        news: list[tuple[int, Trajectory | None]] = []
        for event in events:
            if event.slot not in self.running:
                self._held.append(event)
            elif isinstance(event, Turn):
                self._requests[event.trajectory] = event
                news.append((self.running[event.slot], event.trajectory))
            else:
                for name in RESULT_FIELDS:
                    setattr(event.slot, name, getattr(event.result, name))
                news.append((self.running[event.slot], None))
        return news
