"""Passes the turns of a replica's agent episodes to vLLM, on all ranks of the replica."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hybrid3d.agents.runner import Ended, Runner, TurnRequest
from hybrid3d.batch.trajectory import Status, Trajectory
from hybrid3d.batch.turn import Turn
from hybrid3d.config.environments import environments_of
from hybrid3d.vision.image import Image, Images

if TYPE_CHECKING:
    from hybrid3d.rollout.vllm.engine import Engine

IDLE_WAIT_S = 0.05  # for an episode, before the replica looks at the job's counters again
RESULT_FIELDS = (
    "prompt",
    "progress",
    "episode",
    "tokens",
    "routing",
    "images",
    "text",
    "extra_fields",
)

News = list[
    tuple[int, Turn | None]
]  # Each has an episode's index, and its new turn unless it ended.


class Episodes:
    """Keeps a replica's unfinished episodes, also from one step to the next.

    Only the replica's first rank has a `Runner`, so a tool runs once. It tells the other ranks of
    each turn, and all of them make the same calls of their engines.
    """

    def __init__(self, runner: Runner | None, engine: "Engine", ranks: Sequence[int]) -> None:
        self._runner = runner
        self._engine = engine
        self._ranks = ranks
        self._environments = {each.name for each in environments_of(engine.settings.config.agent)}
        self._turns: dict[Trajectory, list[Turn]] = {}  # the unfinished ones, by episode
        self._episode_of: dict[Turn, Trajectory] = {}
        self._requests: dict[Turn, TurnRequest] = {}  # on the first rank
        # Each episode's images that all ranks of the replica have, so that the bytes travel once.
        self._images: defaultdict[Trajectory, dict[Image, Image]] = defaultdict(dict)
        self._held: list[TurnRequest | Ended] = []  # of episodes that are not running now
        self.running: dict[Trajectory, int] = {}  # in this switch, with their indices in it

    def begin_switch(self, trajectories: Sequence[Trajectory]) -> None:
        """Make room in the environments that a switch's `trajectories` need.

        An interrupted episode that is not among them, as in a validation, would keep its place
        while they wait for it. So it is closed, and starts again in its own next switch.
        """
        self.running.clear()
        needed = self._environments.intersection(each.prompt.agent for each in trajectories)
        if not needed:
            return
        for episode in self._turns.keys() - set(trajectories):
            if episode.prompt.agent in needed:
                self.cancel(episode)

    def start(self, episode: Trajectory, index: int, version: int) -> None:
        """Start an episode, or go on with one that an earlier switch interrupted."""
        self.running[episode] = index
        if episode not in self._turns:
            self._turns[episode] = []
            if episode.status is not Status.STARTED:  # One that starts again keeps its age.
                episode.version = version
            episode.status = Status.STARTED  # Its tokens come only at its end.
            episode.last_version = version
            if self._runner:
                self._runner.start(episode, f"{version}-{episode.group}")
        for turn in self._turns[episode]:
            self._engine.submit(turn)

    def cancel(self, episode: Trajectory) -> None:
        """Forget an episode, if this replica has it. Its turns must not be in the engine."""
        for turn in self._turns.pop(episode, []):
            del self._episode_of[turn]
            self._requests.pop(turn, None)
        self._images.pop(episode, None)
        self._held = [event for event in self._held if event.slot is not episode]
        if self._runner:
            self._runner.cancel(episode)

    def count_waiting(self) -> int:
        """Count the running episodes that have no turn in the engine. Any thread may call this."""
        return sum(not self._turns.get(episode) for episode in list(self.running))

    def hand_back(self, turn: Turn) -> None:
        """Give a turn that the engine has finished to the episode that asked for it."""
        self._turns[self._episode_of.pop(turn)].remove(turn)
        if request := self._requests.pop(turn, None):
            request.sampled.set_result(None)

    def advance(self, trajectories: Sequence[Trajectory], busy: bool) -> list[Trajectory]:
        """Submit the turns that episodes ask for, and return the episodes that have finished.

        `trajectories` are this switch's. If the engine is not `busy`, this waits briefly for news.
        """
        if not self.running:
            return []
        finished = []
        for index, turn in self._broadcast_turn_requests(trajectories, wait=not busy):
            episode = trajectories[index]
            if turn:
                turn.images = self._with_content(episode, turn.images)
                self._turns[episode].append(turn)
                self._episode_of[turn] = episode
                self._engine.submit(turn)
                continue
            if abandoned := self._turns[episode]:
                self._engine.abort(abandoned)
            self.cancel(episode)
            del self.running[episode]
            finished.append(episode)
        return finished

    def _broadcast_turn_requests(self, trajectories: Sequence[Trajectory], wait: bool) -> News:
        """Return the first rank's news of its episodes, on all ranks of the replica."""
        world = self._engine.settings.world
        first, *others = self._ranks
        world.watchdog.beat()  # Episodes have time limits of their own.
        if not self._runner:
            received = world.exchange((), [first], lambda _: list[Any]())[first]
            return [(index, fields and Turn(**fields)) for index, fields in received]
        news = self._take_events(self._runner, IDLE_WAIT_S if wait else 0)
        message = [
            (index, turn and self._request_fields(trajectories[index], turn))
            for index, turn in news
        ]
        world.exchange(others, (), lambda _: message)
        return news

    def _request_fields(self, episode: Trajectory, turn: Turn) -> dict[str, Any]:
        sent = self._images.get(episode, {})
        images = tuple(x.without_content() if x.image in sent else x for x in turn.images)
        return {"prompt_ids": turn.prompt_ids, "sampling": turn.sampling, "images": images}

    def _with_content(self, episode: Trajectory, images: Images) -> Images:
        """Return a turn's images as they first came for its episode, and keep the new ones."""
        known = self._images[episode]
        return tuple(x._replace(image=known.setdefault(x.image, x.image)) for x in images)

    def _take_events(self, runner: Runner, wait_s: float) -> News:
        events = self._held + runner.take_events(wait_s)
        self._held = []
        news: News = []
        for event in events:
            if event.slot not in self.running:
                self._held.append(event)
            elif isinstance(event, TurnRequest):
                self._requests[event.turn] = event
                news.append((self.running[event.slot], event.turn))
            else:
                for name in RESULT_FIELDS:
                    setattr(event.slot, name, getattr(event.result, name))
                news.append((self.running[event.slot], None))
        return news
