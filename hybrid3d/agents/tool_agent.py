"""verl's `tool_agent`: the model and its tools take turns, until it calls none or meets a limit."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

from hybrid3d.agents.loops import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, register
from hybrid3d.agents.parsers import FunctionCall, Parsed
from hybrid3d.agents.replies import TRUNCATIONS, Reply, failure
from hybrid3d.agents.tools import AgentData
from hybrid3d.chat.messages import Message

# A reply that is too long for its episode leaves the model this share of the room, up to a limit.
ANSWER_SHARE, MAX_ANSWER_TOKENS = 0.25, 512
MAX_CHARACTERS_PER_TOKEN = 32  # More than this of a reply is cut without being tokenized.


@register("tool_agent")
class ToolAgentLoop(AgentLoopBase):
    """Runs an episode with the job's tools. A subclass may override `find_calls`."""

    def find_calls(self, ids: list[int], schemas: Sequence[dict[str, Any]]) -> Parsed:
        """Return the parts of the turn that was just sampled."""
        episode = self.server_manager
        read = episode.transcript.read(episode.turns[-1].prompt_ids, ids, schemas)
        calls = [FunctionCall.of(call) for call in read.calls]
        return Parsed(read.content, calls, read.broken, read.reasoning)

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        episode = self.server_manager
        limits = self.rollout_config.multi_turn
        offered = episode.offered_tools()
        schemas = list(offered.values())
        prompt = episode.prompt_ids_with(schemas)
        room = min(episode.max_tokens, self.rollout_config.max_model_len - len(prompt))
        data = AgentData(episode.id, list(kwargs["raw_prompt"]), kwargs["tools_kwargs"])
        ids: list[int] = []
        mask: list[int] = []
        rewards: list[float] = []
        metrics = AgentLoopMetrics()
        answers = replies = 0
        while True:
            turn = await episode.generate(episode.id, prompt + ids, sampling_params)
            ids += turn.token_ids
            mask += [1] * len(turn.token_ids)
            answers += 1
            parsed = self.find_calls(turn.token_ids, schemas)
            if limits_reached(limits, answers, replies) or len(ids) >= episode.max_tokens:
                break
            episode.events["broken_calls"] += parsed.broken
            if not parsed.calls:
                break
            data.messages.append(parsed.message)
            start = time.perf_counter()
            results = await self._call_all(parsed.calls, offered, data)
            metrics.tool_calls += time.perf_counter() - start
            rewards += [reply.reward for reply in results[: limits.max_parallel_calls]]
            write = partial(
                episode.transcript.after_turn, prompt + ids, data.messages, tools=schemas
            )
            fitted = self._fit(parsed.calls, results, write, room - len(ids))
            if not fitted:
                episode.reached_limit = True
                break
            messages, between = fitted
            data.messages += messages
            ids += between
            mask += [0] * len(between)
            replies += 1
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=ids,
            response_mask=mask,
            metrics=metrics,
            num_turns=answers + replies + 1,
            extra_fields=data.extra_fields | {"tool_rewards": rewards, "turn_scores": []},
        )

    async def _call_all(
        self, calls: list[FunctionCall], offered: Any, data: AgentData
    ) -> list[Reply]:
        """Make a turn's calls at once. Those over `max_parallel_calls` get an error instead."""
        episode = self.server_manager
        limit = self.rollout_config.multi_turn.max_parallel_calls or len(calls)
        running = (episode.call_tool(call, offered, data) for call in calls[:limit])
        replies = list(await asyncio.gather(*running))
        for call in calls[limit:]:
            cause = f"it was not run, as the limit of calls in one turn is {limit}"
            replies.append(failure(call.name, "dropped_calls", cause))
            episode.events["dropped_calls"] += 1
        return replies

    def _fit(
        self,
        calls: list[FunctionCall],
        replies: list[Reply],
        write: Callable[[list[Message]], list[int]],
        room: int,
    ) -> tuple[list[Message], list[int]] | None:
        """Return the replies as messages and as ids, cut if need be so that the model can answer.

        `write` makes their ids. Returns None if the episode has no room for them even so.
        """
        episode = self.server_manager
        cut = TRUNCATIONS[self.rollout_config.multi_turn.tool_response_truncate_side]
        budget = room - min(int(room * ANSWER_SHARE), MAX_ANSWER_TOKENS)
        limit = min(max(len(reply.text) for reply in replies), room * MAX_CHARACTERS_PER_TOKEN)
        while True:
            texts = [min(each.text, cut(each.text, max(limit, 1)), key=len) for each in replies]
            messages = [call.reply(text) for call, text in zip(calls, texts, strict=True)]
            between = write(messages)
            if len(between) <= budget or limit <= 1:
                break
            limit = int(limit * min(0.95, budget / len(between)))
        if len(between) >= room:
            return None
        for reply, text in zip(replies, texts, strict=True):
            if text != reply.text and "truncated_replies" not in reply.events:
                episode.events["truncated_replies"] += 1
        return messages, between


def limits_reached(limits: Any, answers: int, replies: int) -> bool:
    """Tell whether an episode has had all the turns that the keys under `multi_turn` allow."""
    return answers >= (limits.max_assistant_turns or inf) or replies >= (
        limits.max_user_turns or inf
    )
