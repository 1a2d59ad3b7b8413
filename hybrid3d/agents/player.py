"""The `Player` runs the user's loop or function for one episode, and makes a trajectory of it."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from hybrid3d.agents.assembly import assemble, cache_hits, outputs_of
from hybrid3d.agents.environments.catalog import loops_of, make_environments
from hybrid3d.agents.environments.harness_loop import HarnessLoop
from hybrid3d.agents.environments.loop import EnvironmentLoop
from hybrid3d.agents.episode import Episode
from hybrid3d.agents.function_workers import FunctionWorkers
from hybrid3d.agents.loops import AgentLoopOutput, Keys
from hybrid3d.agents.pictures import refuse_other_media
from hybrid3d.agents.registry import SECTION, load_agent_function, load_loops
from hybrid3d.agents.replies import warn_once
from hybrid3d.agents.tool_agent import ToolAgentLoop
from hybrid3d.agents.toolbox import Toolbox
from hybrid3d.batch.trajectory import EpisodeFacts, Segment, Status, Trajectory
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import has_parts, images_in, is_image
from hybrid3d.chat.tokenizer import decoder
from hybrid3d.config import Config
from hybrid3d.data.prompts import AGENT_FUNCTION
from hybrid3d.errors import Failure, RunError, describe_exception
from hybrid3d.rewards.builtin import why_unscorable
from hybrid3d.rewards.responses import RESPONSE_MESSAGES
from hybrid3d.rewards.results import to_details, valid_text

# These loops need no pixels. Any other gets its row's images as PIL's, as in verl.
RUNS_WITH_HANDLES = ToolAgentLoop.run, EnvironmentLoop.run, HarnessLoop.run


class Player:
    """This holds the user's loops, function and tools. Its coroutines share one event loop."""

    def __init__(self, config: Config, chat: ChatFormat, vocab_size: int) -> None:
        """Load the user's loops and function, or raise an InputError."""
        agent = config.rollout.agent
        self.loops = load_loops(agent.agent_loop_config_path)
        self.toolbox = Toolbox(config.rollout.multi_turn, chat.processor)
        self.environments = make_environments(config.rollout)
        self._function: Callable[..., Any] | None = None
        self._workers: FunctionWorkers | None = None
        if agent.function and agent.function_workers:
            self._workers = FunctionWorkers(agent)
        elif agent.function:
            self._function = load_agent_function(agent.function)
        self._config = config
        self._vocab_size = vocab_size
        self.chat = deepcopy(chat)  # A fast tokenizer refuses changes from two threads.
        self._decode = decoder(self.chat.tokenizer)
        self._keys = _verl_config(config)
        self._endpoint: Any = None
        self._scores_itself: set[bool] = set()  # what the agent function has done so far

    async def open(self) -> None:
        """Load the tools and environments, and start the endpoint if any of them needs it."""
        await self.toolbox.load()
        has_function = self._config.rollout.agent.function
        if has_function or any(each.needs_endpoint for each in self.environments.values()):
            from hybrid3d.agents.endpoints.server import Endpoint

            self._endpoint = Endpoint()
        if self._workers:  # They inherit the endpoint's exemption from proxies.
            await self._workers.start()
        for environment in self.environments.values():
            await environment.open()
        self.loops |= loops_of(self.environments, self.loops, self.toolbox, self._endpoint)

    async def close_endpoint(self) -> None:
        if self._endpoint:
            await self._endpoint.close()

    def kill_workers(self) -> None:
        """End the processes of the function, the tools and the environments. Any thread may."""
        if self._workers:
            self._workers.close()
        self.toolbox.close()
        for environment in self.environments.values():
            environment.kill()

    async def play(
        self, result: Trajectory, uid: str, sample_index: int, sample_turn: Callable[..., Any]
    ) -> Trajectory:
        """Fill the empty `result` and return it, or return a trajectory that says why it failed.

        `uid` names the episode's group, and `sample_turn` is awaited for each of its turns.
        """
        episode = Episode(
            result, self._config, self.chat, self.toolbox, self._vocab_size, sample_turn
        )
        try:
            async with episode.deadline:
                episode.restart_the_clock()
                await self._fill(result, episode, uid, sample_index)
        except GeneratorExit:
            raise
        except BaseException as error:  # The user's code may raise any, and none may hang the step.
            cause = str(error) if isinstance(error, Failure) else describe_exception(error)
            if episode.deadline.expired():
                cause = f"it took over {SECTION}.timeout between two turns"
            return self._failed(result, episode, valid_text(cause), isinstance(error, RunError))
        return result

    async def _fill(
        self, result: Trajectory, episode: Episode, uid: str, sample_index: int
    ) -> None:
        """Run the episode's function or loop, and put what it produced into `result`."""
        rollout = self._config.rollout
        row = deepcopy(dict(result.prompt.columns))  # The group's other episodes must not share it.
        function = partial(self._workers.call, result.group) if self._workers else self._function
        if result.prompt.agent == AGENT_FUNCTION and function:
            from hybrid3d.agents.openai_agent import run_function

            row = await _row_for_a_client(row, episode, self._config.data.prompt_key)
            outputs, score, text = await run_function(
                function, row, episode, self._endpoint, rollout.multi_turn
            )
            result.text = text
            self._check_who_scores(episode, score)
        else:
            row |= {"uid": uid, "session_id": sample_index}
            outputs = await self._run_loop_class(episode, row)
            score = outputs[-1].reward_score
        turns = [turn for turn in episode.turns if turn.finish_reason]
        segments, tree = assemble(result, outputs, turns, rollout.max_model_len)
        self._check_ids(result)
        last = outputs[-1]
        if result.text is None:
            result.text = self._decode(np.array(last.response_ids[: episode.max_tokens], np.int32))
        result.status = Status.TRUNCATED if episode.reached_limit else Status.COMPLETED
        messages = episode.transcript.messages(outputs, turns)
        result.extra_fields = {RESPONSE_MESSAGES: messages} | last.extra_fields
        result.episode = EpisodeFacts(
            last.num_turns,
            dict(episode.events) | cache_hits(turns),
            {"generate_sequences": episode.generating_s, "tool_calls": last.metrics.tool_calls},
            segments,
            None if score is None else to_details(score),
            tree=tree,
        )

    async def _run_loop_class(self, episode: Episode, row: dict[str, Any]) -> list[AgentLoopOutput]:
        prompt = episode.prompt
        extra = deepcopy(prompt.extra_info)
        row |= {"raw_prompt": deepcopy(prompt.messages), "extra_info": extra}
        row |= {"tools_kwargs": extra.get("tools_kwargs") or {}, "index": extra.get("index", 0)}
        processor = self.chat.processor
        loop = self.loops[str(prompt.agent)](
            trainer_config=SimpleNamespace(config=self._keys),
            server_manager=episode,
            tokenizer=self.chat.tokenizer,
            processor=processor and processor.of_transformers,
            dataset_cls=None,
            data_config=SimpleNamespace(config=self._keys.data),
        )
        if type(loop).run not in RUNS_WITH_HANDLES:
            row = await episode.reader.as_pictures(row)
        found = await loop.run(episode.sampling_params, **row)
        outputs = found if isinstance(found, list) else [found]
        if not outputs or not all(isinstance(output, AgentLoopOutput) for output in outputs):
            raise TypeError("its run method must return an AgentLoopOutput, or a list of them")
        for output in outputs:
            if media := output.multi_modal_data:
                where = "multi_modal_data"
                refuse_other_media(media, where)
                given = media.get("images", media.get("image"))  # Older loops have the second.
                images = await episode.reader.images(f"an image in {where}", given, True)
                output.multi_modal_data = {"images": images}
        return outputs

    def _check_ids(self, result: Trajectory) -> None:
        if not result.length:
            return
        ids = result.tokens.ids
        if ids.min() < 0 or ids.max() >= self._vocab_size:
            raise ValueError("its response_ids have ids that the model lacks")

    def _check_who_scores(self, episode: Episode, score: Any) -> None:
        """Fail an episode that a limit has left without a score, unless a reward can score it."""
        prompt = episode.prompt
        config = self._config
        self._scores_itself.add(score is not None)
        built_in = config.needs_rule_reward and config.reward.uses_built_in
        unscorable = built_in and why_unscorable(prompt.data_source, prompt.ground_truth)
        if score is None and episode.reached_limit and unscorable:
            raise ValueError("it ended at a limit without a score, and there is no reward function")
        if len(self._scores_itself) > 1:
            warn_once(
                "the agent scores some episodes and the reward function others, such as those that "
                "end at a limit; the two must use one scale"
            )

    def _failed(self, begun: Trajectory, episode: Episode, cause: str, fatal: bool) -> Trajectory:
        """Return a failed episode. One that is to score 0 keeps its turns, to be trained on."""
        result = Trajectory(
            episode.prompt, begun.group, begun.sampling, status=Status.COMPLETED, text=""
        )
        rollout = self._config.rollout
        segments: list[Segment] = []
        tree = None
        turns = [turn for turn in episode.turns if turn.finish_reason]
        if turns and rollout.agent.on_failure == "zero" and not fatal:
            segments, tree = assemble(result, outputs_of(turns), turns, rollout.max_model_len)
        result.episode = EpisodeFacts(
            0, episode.events, {}, segments, failure=cause, fatal=fatal, tree=tree
        )
        return result


async def _row_for_a_client(row: dict[str, Any], episode: Episode, prompt_key: str) -> Any:
    """Return a row with its images as data URIs, which in its prompt are OpenAI's parts."""
    if images_in(episode.prompt.messages):
        row = row | {prompt_key: deepcopy(episode.prompt.messages)}
        for message in filter(has_parts, row[prompt_key]):
            for part in filter(is_image, message["content"]):
                part.update(type="image_url", image_url={"url": part.pop("image")})
    return await episode.reader.as_data_uris(row)


def _verl_config(config: Config) -> Keys:
    keys = Keys(config.model_dump())
    keys.actor_rollout_ref.rollout.update(
        prompt_length=config.data.max_prompt_length,
        response_length=config.data.max_response_length,
    )
    return keys
