"""Runs a replica's episodes on an event loop, in a thread of the replica's first rank.

The rank's main thread drives vLLM. It takes the turns that episodes ask for from a queue, and hands
each back when it has been sampled. The loop also runs during training, so tools' calls go on then.
"""

import asyncio
import resource
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event, Thread
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hybrid3d.agents.assembly import assemble, cache_hits, outputs_of
from hybrid3d.agents.episode import Episode
from hybrid3d.agents.loops import AgentLoopOutput, Keys
from hybrid3d.agents.parsers import FunctionCall
from hybrid3d.agents.registry import SECTION, check_agents, load_agent_function, load_loops
from hybrid3d.agents.replies import Reply, warn_once
from hybrid3d.agents.toolbox import Toolbox
from hybrid3d.agents.tools import AgentData
from hybrid3d.batch.trajectory import EpisodeFacts, Status, Trajectory
from hybrid3d.batch.turn import Turn
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.tokenizer import decoder
from hybrid3d.config import Config
from hybrid3d.data.prompts import AGENT_FUNCTION, Prompt
from hybrid3d.errors import Failure, RunError, describe_exception
from hybrid3d.rewards.builtin import why_unscorable
from hybrid3d.rewards.responses import RESPONSE_MESSAGES
from hybrid3d.rewards.results import to_details, valid_text

CLOSE_TIMEOUT_S, BLOCKED_WARNING_S = 10, 30


class TurnRequest(NamedTuple):
    """An episode's request for a turn. `sampled` is to be set once `turn` has finished."""

    slot: Trajectory
    turn: Turn
    sampled: "Future[None]"


class Ended(NamedTuple):
    """An episode's result, which is to replace the contents of its `slot`."""

    slot: Trajectory
    result: Trajectory


T = TypeVar("T")


class Runner:
    """Starts episodes, and reports their turns and results. Only the main thread may call it."""

    def __init__(self, config: Config, chat: ChatFormat, vocab_size: int) -> None:
        """Load the user's loops and tools, or raise an InputError."""
        self._config, self._vocab_size, agent = config, vocab_size, config.rollout.agent
        self.loops = load_loops(agent.agent_loop_config_path)
        self._function = load_agent_function(agent.function) if agent.function else None
        self._chat = deepcopy(chat)  # A fast tokenizer refuses changes from two threads.
        self._decode, self._keys = decoder(self._chat.tokenizer), _verl_config(config)
        self._events: SimpleQueue[TurnRequest | Ended] = SimpleQueue()
        self._running: dict[Trajectory, Future[None]] = {}
        self._endpoint: Any = None
        self._scores_itself: set[bool] = set()  # what the agent function has done so far
        self._ping = 0.0, Event()  # when the event loop was last asked to set this
        self._ping[1].set()
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each episode has sockets.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._loop = asyncio.new_event_loop()
        Thread(target=self._run_loop, name="episodes", daemon=True).start()
        self.toolbox = Toolbox(config.rollout.multi_turn)
        try:
            self._on_loop(self._open()).result()
            self.agents = check_agents(config.rollout, self.loops, self.toolbox.schemas, self._chat)
        except BaseException:
            self.close()
            raise

    def _run_loop(self) -> None:
        while True:
            with suppress(SystemExit):  # A user's task has called sys.exit, and has ended by it.
                return self._loop.run_forever()

    def _on_loop(self, coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _open(self) -> None:
        await self.toolbox.load()
        if self._function:
            from hybrid3d.agents.endpoint import Endpoint

            self._endpoint = Endpoint()

    def start(self, slot: Trajectory, uid: str) -> None:
        """Start the episode of a trajectory, whose group is named `uid`."""
        empty = Trajectory(slot.prompt, slot.group, slot.sampling)
        self._running[slot] = self._on_loop(self._run(slot, empty, uid, slot.sample))

    def try_tool(self, call: FunctionCall, prompt: Prompt) -> Reply:
        """Call a tool as a row's episode would, and wait for its reply."""
        data = AgentData("check", prompt.messages, prompt.extra_info.get("tools_kwargs") or {})
        return self._on_loop(self.toolbox.call(call, [call.name], data)).result()

    def cancel(self, slot: Trajectory) -> None:
        if running := self._running.pop(slot, None):
            running.cancel()

    def take_events(self, wait_s: float) -> list[TurnRequest | Ended]:
        """Return what episodes have asked for or finished, waiting at most `wait_s` for any."""
        self._check_the_loop_runs()
        events: list[TurnRequest | Ended] = []
        with suppress(Empty):
            while True:
                event = self._events.get(timeout=0 if events else wait_s)
                events += [event] * (event.slot in self._running)
                if isinstance(event, Ended):
                    self._running.pop(event.slot, None)
        return events

    def close(self) -> None:
        """End all episodes, the endpoint, the MCP sessions and the tools' processes."""
        with suppress(TimeoutError):  # A user's loop may be blocking the thread.
            self._on_loop(self._cancel_all()).result(CLOSE_TIMEOUT_S)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self.toolbox.close()

    async def _cancel_all(self) -> None:
        if self._endpoint:
            await self._endpoint.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _sample(self, slot: Trajectory, turn: Turn) -> None:
        sampled: Future[None] = Future()
        sampled.set_running_or_notify_cancel()
        self._events.put(TurnRequest(slot, turn, sampled))
        await asyncio.wrap_future(sampled)

    async def _run(self, slot: Trajectory, result: Trajectory, uid: str, sample: int) -> None:
        tools = self._chat, self.toolbox, self._vocab_size
        episode = Episode(result, self._config, *tools, partial(self._sample, slot))
        try:
            async with episode.deadline:
                episode.restart_the_clock()
                await self._play(episode, result, uid, sample)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            cause = str(error) if isinstance(error, Failure) else describe_exception(error)
            if episode.deadline.expired():
                cause = f"it took over {SECTION}.timeout between two turns"
            result = self._failed(slot, episode, valid_text(cause), isinstance(error, RunError))
        self._events.put(Ended(slot, result))

    def _failed(self, slot: Trajectory, episode: Episode, cause: str, fatal: bool) -> Trajectory:
        """Return a failed episode. One that is to score 0 keeps its turns, to be trained on."""
        result = Trajectory(
            episode.prompt, slot.group, slot.sampling, status=Status.COMPLETED, text=""
        )
        rollout, segments = self._config.rollout, []
        turns = [turn for turn in episode.turns if turn.finish_reason]
        if turns and rollout.agent.on_failure == "zero" and not fatal:
            segments = assemble(result, outputs_of(turns), turns, rollout.max_model_len)
        result.episode = EpisodeFacts(0, episode.events, {}, segments, failure=cause, fatal=fatal)
        return result

    def _check_who_scores(self, episode: Episode, score: Any) -> None:
        """Fail an episode that a limit has left without a score, unless a reward can score it."""
        prompt, config = episode.prompt, self._config
        self._scores_itself.add(score is not None)
        built_in = config.needs_rule_reward and not config.reward.custom_reward_function.path
        unscorable = built_in and why_unscorable(prompt.data_source, prompt.ground_truth)
        if score is None and episode.reached_limit and unscorable:
            raise ValueError("it ended at a limit without a score, and there is no reward function")
        if len(self._scores_itself) > 1:
            warn_once(
                "the agent scores some episodes and the reward function others, such as those that "
                "end at a limit; the two must use one scale"
            )

    def _check_the_loop_runs(self) -> None:
        """Raise if code has blocked the event loop for `agent.timeout`, which it would not heed."""
        sent, answered = self._ping
        if answered.is_set():
            self._ping = time.monotonic(), Event()
            self._loop.call_soon_threadsafe(self._ping[1].set)
        elif (blocked := time.monotonic() - sent) > BLOCKED_WARNING_S:
            problem = "an agent blocks the event loop, as a plain OpenAI client in `async def` does"
            if blocked > self._config.rollout.agent.timeout:
                raise RunError(f"{problem}, and has done so for {SECTION}.timeout")
            warn_once(problem)

    async def _play(self, episode: Episode, result: Trajectory, uid: str, sample: int) -> None:
        """Run the episode's function or loop, and put what it produced into `result`."""
        prompt, score, multi_turn = result.prompt, None, self._config.rollout.multi_turn
        row = deepcopy(
            dict(prompt.columns)
        )  # The group's other episodes must not see changes to it.
        if prompt.agent == AGENT_FUNCTION and self._function:
            from hybrid3d.agents.openai_agent import run_function

            found = await run_function(self._function, row, episode, self._endpoint, multi_turn)
            outputs, score, result.text = found
            self._check_who_scores(episode, score)
        else:
            outputs = await self._run_loop_class(episode, row | {"uid": uid, "session_id": sample})
            score = outputs[-1].reward_score
        turns = [turn for turn in episode.turns if turn.finish_reason]
        segments = assemble(result, outputs, turns, self._config.rollout.max_model_len)
        if (
            result.length
            and not 0 <= result.tokens.ids.min() <= result.tokens.ids.max() < self._vocab_size
        ):
            raise ValueError("its response_ids have ids that the model lacks")
        last = outputs[-1]
        if result.text is None:
            result.text = self._decode(np.array(last.response_ids[: episode.max_tokens], np.int32))
        result.status = Status.TRUNCATED if episode.reached_limit else Status.COMPLETED
        messages = episode.transcript.messages(outputs)
        result.extra_fields = {RESPONSE_MESSAGES: messages} | last.extra_fields
        result.episode = EpisodeFacts(
            last.num_turns,
            dict(episode.events) | cache_hits(turns),
            {"generate_sequences": episode.generating_s, "tool_calls": last.metrics.tool_calls},
            segments,
            None if score is None else to_details(score),
        )

    async def _run_loop_class(self, episode: Episode, row: dict[str, Any]) -> list[AgentLoopOutput]:
        prompt, keys = episode.prompt, self._keys
        extra = deepcopy(prompt.extra_info)
        row |= {"raw_prompt": deepcopy(prompt.messages), "extra_info": extra}
        row |= {"tools_kwargs": extra.get("tools_kwargs") or {}, "index": extra.get("index", 0)}
        loop = self.loops[str(prompt.agent)](
            trainer_config=SimpleNamespace(config=keys),
            server_manager=episode,
            tokenizer=self._chat.tokenizer,
            processor=None,
            dataset_cls=None,
            data_config=SimpleNamespace(config=keys.data),
        )
        found = await loop.run(episode.sampling_params, **row)
        outputs = found if isinstance(found, list) else [found]
        if not outputs or not all(isinstance(output, AgentLoopOutput) for output in outputs):
            raise TypeError("its run method must return an AgentLoopOutput, or a list of them")
        return outputs


def _verl_config(config: Config) -> Keys:
    keys, data = Keys(config.model_dump()), config.data
    lengths = {"prompt_length": data.max_prompt_length, "response_length": data.max_response_length}
    keys.actor_rollout_ref.rollout.update(lengths)
    return keys
