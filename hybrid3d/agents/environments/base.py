"""An `Environment` serves a whole run, and makes an `Instance` for each episode."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from hybrid3d.agents.replies import Reply
from hybrid3d.chat.messages import Message
from hybrid3d.config.environments import HELD_OUT_SEED, NamedEnvironment
from hybrid3d.config.schema import Rollout
from hybrid3d.errors import Failure

log = logging.getLogger(__name__)

Row = dict[str, Any]
Opening = str | list[dict[str, Any]] | None  # A list has messages, or the parts of one.


class EnvironmentFailed(Failure):
    """An episode has lost its environment. `agent.on_failure` says what follows."""


class Instance:
    """This is one episode's state in an environment. Each method keeps its own time limit."""

    is_done = False  # The environment has ended the episode.
    close_problem: str | None = None

    async def reset(self, row: Row) -> Opening:
        """Wait for a place, begin the episode, and return anything to add to its prompt."""
        raise NotImplementedError

    async def call(self, name: str, arguments: dict[str, Any]) -> Reply:
        """Call one of the environment's tools."""
        raise NotImplementedError

    async def step(self, text: str) -> Reply | None:
        """Answer a turn that calls no tool, or return None to end the episode."""
        return None

    async def play(self, row: Row, base_url: str, api_key: str) -> dict[str, Any]:
        """Run the environment's own agent, if it `needs_endpoint`, and return the score."""
        raise NotImplementedError

    async def score(self, messages: list[Message]) -> dict[str, Any] | None:
        """Return a dict with the episode's score, or None to leave that to the reward function."""
        raise NotImplementedError

    async def close(self) -> None:
        """Free what the episode holds, even in the middle of another method."""
        raise NotImplementedError


class Environment:
    """This is an environment of the config, in the first rank of one generation replica."""

    needs_endpoint = False  # Its episodes reach the model over HTTP.
    gives_scores = True

    def __init__(self, entry: NamedEnvironment, config: Rollout) -> None:
        self.name = entry.name
        self.entry = entry
        self.config = config
        self.schemas: dict[str, dict[str, Any]] = {}  # of its tools, once it is open
        self._closing: set[asyncio.Task[None]] = set()
        self._has_warned = False

    async def open(self) -> None:
        """Get ready for episodes, or raise an InputError."""
        raise NotImplementedError

    def new_instance(self) -> Instance:
        raise NotImplementedError

    def kill(self) -> None:
        """Kill all its processes. Any thread may call this."""
        raise NotImplementedError

    async def rows(self, held_out: bool) -> list[Row]:
        """Return the environment's own tasks, which stand for a data file. Each is a seed."""
        agent = self.config.agent
        if held_out:
            seeds = range(HELD_OUT_SEED, HELD_OUT_SEED + agent.val_tasks)
        else:
            seeds = range(agent.train_tasks)
        return [{"data_source": self.name, "agent_name": self.name, "seed": seed} for seed in seeds]

    @asynccontextmanager
    async def instance(self) -> AsyncIterator[Instance]:
        """Yield a new instance, and close it afterwards, however often the caller is cancelled."""
        instance = self.new_instance()
        try:
            yield instance
        finally:
            closing = asyncio.create_task(self._close_instance(instance))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
            await asyncio.shield(closing)

    async def _close_instance(self, instance: Instance) -> None:
        await instance.close()
        if instance.close_problem and not self._has_warned:
            self._has_warned = True
            log.warning(f"{instance.close_problem}\nagent/close_errors counts such episodes")

    async def close(self) -> None:
        """Wait until the instances of the episodes that have ended are closed."""
        await asyncio.gather(*self._closing, return_exceptions=True)
