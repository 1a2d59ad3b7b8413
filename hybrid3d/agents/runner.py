"""Runs a replica's episodes on an event loop, in a thread of the replica's first rank.

The rank's main thread drives vLLM. It takes the turns that episodes ask for from a queue, and hands
each back when it has been sampled. The loop also runs during training, so tools' calls go on then.
"""

import asyncio
import math
import resource
import sys
import time
from collections.abc import Collection, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Any, NamedTuple, TypeVar

from hybrid3d.agents.environments.base import Environment
from hybrid3d.agents.environments.catalog import warn_of_unused_rewards
from hybrid3d.agents.parsers import FunctionCall
from hybrid3d.agents.player import Player
from hybrid3d.agents.registry import SECTION, check_agents
from hybrid3d.agents.replies import Reply, warn_once
from hybrid3d.agents.tools import AgentData
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.batch.turn import Turn
from hybrid3d.chat.format import ChatFormat
from hybrid3d.config import Config
from hybrid3d.data.prompts import Prompt
from hybrid3d.data.rows import Generated
from hybrid3d.errors import RunError

CLOSE_TIMEOUT_S = 10
BLOCKED_WARNING_S = 30
# The engine gives up the GIL at each of a pass's kernels, and then waits this long to get it back.
GIL_SWITCH_S = 0.0002


class TurnRequest(NamedTuple):
    """An episode's request for a turn. `sampled` is to be set once `turn` has finished."""

    slot: Trajectory
    turn: Turn
    sampled: "Future[None]"


class Ended(NamedTuple):
    """An episode's result, which is to replace the contents of its `slot`."""

    slot: Trajectory
    result: Trajectory


class _Attempt(NamedTuple):
    result: Trajectory
    running: "Future[None]"


T = TypeVar("T")


class Runner:
    """Starts episodes, and reports their turns and results. Only the main thread may call it."""

    def __init__(self, config: Config, chat: ChatFormat, vocab_size: int) -> None:
        """Load the user's loops and tools, or raise an InputError."""
        self._player = Player(config, chat, vocab_size)
        self.toolbox = self._player.toolbox
        self.environments = self._player.environments
        self._timeout_s = config.rollout.agent.timeout
        self._close_timeout_s = CLOSE_TIMEOUT_S
        if self.environments:
            self._close_timeout_s += math.ceil(config.rollout.agent.close_timeout)
        # Each event comes with its attempt's trajectory, as a cancelled episode may start again.
        self._events: SimpleQueue[tuple[Trajectory, TurnRequest | Ended]] = SimpleQueue()
        self._running: dict[Trajectory, _Attempt] = {}
        self._tasks: set[asyncio.Task[Any]] = set()  # of the episodes, on the event loop
        self._pinged_at = 0.0
        self._ping_answered = Event()  # The event loop sets it, unless it is blocked.
        self._ping_answered.set()
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each episode has sockets.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._usual_switch_s = sys.getswitchinterval()
        if config.rollout.agent.function:  # `tool_agent` does less, and gains nothing by this.
            sys.setswitchinterval(GIL_SWITCH_S)
        self._loop = asyncio.new_event_loop()
        Thread(target=self._run_loop, name="episodes", daemon=True).start()
        try:
            self.wait_for(self._player.open())
            loops = self._player.loops
            self.agents = check_agents(
                config.rollout, loops, self.toolbox.schemas, self.environments, self._player.chat
            )._replace(generated=self._generated_files())
            warn_of_unused_rewards(config, self.environments)
        except BaseException:
            self.close()
            raise

    def _run_loop(self) -> None:
        while True:
            with suppress(SystemExit):  # A user's task has called sys.exit, and has ended by it.
                return self._loop.run_forever()

    def _on_loop(self, coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the episodes' event loop, and return its result."""
        return self._on_loop(coroutine).result()

    def _generated_files(self) -> Generated:
        """Return a function for the rows of each split of each environment's own tasks."""

        def rows(environment: Environment, held_out: bool) -> list[dict[str, Any]]:
            return self.wait_for(environment.rows(held_out))

        return {
            environment.entry.file_name(held_out): partial(rows, environment, held_out)
            for environment in self.environments.values()
            for held_out in (False, True)
        }

    def start(self, slot: Trajectory, uid: str) -> None:
        """Start the episode of a trajectory, whose group is named `uid`."""
        empty = Trajectory(slot.prompt, slot.group, slot.sampling)
        running = self._on_loop(self._run(slot, empty, uid, slot.sample))
        self._running[slot] = _Attempt(empty, running)

    def try_tool(self, call: FunctionCall, prompt: Prompt) -> Reply:
        """Call a tool as a row's episode would, and wait for its reply."""
        data = AgentData("check", prompt.messages, prompt.extra_info.get("tools_kwargs") or {})
        return self.wait_for(self.toolbox.call(call, [call.name], data))

    def cancel(self, slot: Trajectory) -> None:
        if attempt := self._running.pop(slot, None):
            attempt.running.cancel()

    def take_events(self, wait_s: float) -> list[TurnRequest | Ended]:
        """Return what episodes have asked for or finished, waiting at most `wait_s` for any."""
        self._check_the_loop_runs()
        events: list[TurnRequest | Ended] = []
        with suppress(Empty):
            while True:
                result, event = self._events.get(timeout=0 if events else wait_s)
                attempt = self._running.get(event.slot)
                if attempt is None or attempt.result is not result:
                    continue
                events.append(event)
                if isinstance(event, Ended):
                    del self._running[event.slot]
        return events

    def close(self) -> None:
        """End all episodes, their environments, the endpoint, the MCP sessions and the tools."""
        with suppress(TimeoutError):  # A user's loop may be blocking the thread.
            self._on_loop(self._cancel_all()).result(self._close_timeout_s)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._player.kill_workers()
        sys.setswitchinterval(self._usual_switch_s)

    async def _cancel_all(self) -> None:
        """Cancel the episodes first, so that their environments can still close."""
        await self._player.close_endpoint()
        await _cancel(set(self._tasks))
        await asyncio.gather(*(each.close() for each in self.environments.values()))
        await _cancel(asyncio.all_tasks() - {asyncio.current_task()})

    async def _run(self, slot: Trajectory, empty: Trajectory, uid: str, sample_index: int) -> None:
        if task := asyncio.current_task():
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        waits = []

        async def sample_turn(turn: Turn) -> None:
            sampled: Future[None] = Future()
            sampled.set_running_or_notify_cancel()
            self._events.put((empty, TurnRequest(slot, turn, sampled)))
            waits.append(wait := asyncio.wrap_future(sampled))
            await wait

        try:
            result = await self._player.play(empty, uid, sample_index, sample_turn)
        finally:
            for wait in waits:  # Other tasks of the episode may still wait for their turns.
                wait.cancel()
        self._events.put((empty, Ended(slot, result)))

    def _check_the_loop_runs(self) -> None:
        """Raise if code has blocked the event loop for `agent.timeout`, which it would not heed."""
        if self._ping_answered.is_set():
            self._pinged_at = time.monotonic()
            self._ping_answered.clear()
            self._loop.call_soon_threadsafe(self._ping_answered.set)
        elif (blocked := time.monotonic() - self._pinged_at) > BLOCKED_WARNING_S:
            problem = "an agent blocks the event loop, as a plain OpenAI client in `async def` does"
            if blocked > self._timeout_s:
                raise RunError(f"{problem}, and has done so for {SECTION}.timeout")
            warn_once(problem)


async def _cancel(tasks: Collection["asyncio.Task[Any]"]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
