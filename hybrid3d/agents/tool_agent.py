"""verl's `tool_agent`: the model and its tools take turns, until it calls none or meets a limit."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

from hybrid3d.agents.image_places import Context
from hybrid3d.agents.loops import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, register
from hybrid3d.agents.parsers import FunctionCall, Parsed
from hybrid3d.agents.replies import TRUNCATIONS, Content, Reply, failure
from hybrid3d.agents.tools import AgentData
from hybrid3d.chat.messages import Message

# A reply that is too long for its episode leaves the model this share of the room, up to a limit.
ANSWER_SHARE, MAX_ANSWER_TOKENS = 0.25, 512
MAX_CHARACTERS_PER_TOKEN = 32  # More than this of a reply is cut without being tokenized.


class Answer(NamedTuple):
    """This is a reply to the model, and the function that makes a message of its content."""

    reply: Reply
    as_message: Callable[[Content], Message]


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
        offered = episode.offered_tools()
        prompt = episode.prompt_with(list(offered.values()))
        messages = await episode.reader.messages("raw_prompt", kwargs["raw_prompt"], True)
        data = AgentData(episode.id, messages, kwargs["tools_kwargs"])
        return await self.take_turns(sampling_params, prompt, offered, data)

    async def take_turns(
        self,
        sampling_params: dict[str, Any],
        prompt: Context,
        offered: Mapping[str, Any],
        data: AgentData,
    ) -> AgentLoopOutput:
        """Sample turns after the `prompt`, until one gets no answer or a limit is reached."""
        episode = self.server_manager
        limits = self.rollout_config.multi_turn
        schemas = list(offered.values())
        room = min(episode.max_tokens, self.rollout_config.max_model_len - len(prompt.ids))
        images = prompt.images
        ids: list[int] = []
        mask: list[int] = []
        rewards: list[float] = []
        metrics = AgentLoopMetrics()
        turns = rounds = 0
        while True:
            turn = await episode.sample(Context(prompt.ids + ids, images), sampling_params)
            sampled = turn.tokens.ids.tolist()
            ids += sampled
            mask += [1] * len(sampled)
            turns += 1
            parsed = self.find_calls(sampled, schemas)
            is_last = limits_reached(limits, turns, rounds) or len(ids) >= episode.max_tokens
            data.messages.append(parsed.message)
            start = time.perf_counter()
            answers = await self.respond(parsed, offered, data, is_last)
            metrics.tool_calls += time.perf_counter() - start
            rewards += [each.reply.reward for each in answers[: limits.max_parallel_calls]]
            if is_last or not answers:
                break
            so_far = prompt.ids + ids
            write = partial(
                episode.transcript.after_turn, so_far, data.messages, tools=schemas or None
            )
            fitted = self._fit(answers, write, room - len(ids))
            if not fitted:
                episode.reached_limit = True
                break
            messages, between = fitted
            data.messages += messages
            ids += between.ids
            mask += [0] * len(between.ids)
            images += between.images
            rounds += 1
        return AgentLoopOutput(
            prompt_ids=prompt.ids,
            response_ids=ids,
            response_mask=mask,
            multi_modal_data={"images": [each.image for each in images]},
            metrics=metrics,
            num_turns=turns + rounds + 1,
            extra_fields=data.extra_fields | {"tool_rewards": rewards, "turn_scores": []},
        )

    async def respond(
        self, parsed: Parsed, offered: Mapping[str, Any], data: AgentData, is_last: bool
    ) -> list[Answer]:
        """Make a turn's calls at once. Those over `max_parallel_calls` get an error instead.

        As in verl, the calls of a turn that `is_last` are not made.
        """
        if is_last:
            return []
        episode = self.server_manager
        episode.events["broken_calls"] += parsed.broken
        calls = parsed.calls
        limit = self.rollout_config.multi_turn.max_parallel_calls or len(calls)
        running = (self.call_tool(call, offered, data) for call in calls[:limit])
        replies = list(await asyncio.gather(*running))
        for call in calls[limit:]:
            cause = f"it was not run, as the limit of calls in one turn is {limit}"
            replies.append(failure(call.name, "dropped_calls", cause))
            episode.events["dropped_calls"] += 1
        return [Answer(reply, call.reply) for call, reply in zip(calls, replies, strict=True)]

    async def call_tool(
        self, call: FunctionCall, offered: Mapping[str, Any], data: AgentData
    ) -> Reply:
        return await self.server_manager.call_tool(call, offered, data)

    def _fit(
        self, answers: list[Answer], write: Callable[[list[Message]], Context], room: int
    ) -> tuple[list[Message], Context] | None:
        """Return the replies as messages and as ids, cut if need be so that the model can answer.

        `write` makes their ids. Only text is cut, and never an image. Returns None if the episode
        has no room for them even so.
        """
        episode = self.server_manager
        replies = [answer.reply for answer in answers]
        fixed = sum(part["image"].tokens.total for reply in replies for part in reply.images)
        if fixed >= room:
            return None
        cut = TRUNCATIONS[self.rollout_config.multi_turn.tool_response_truncate_side]
        budget = room - min(int((room - fixed) * ANSWER_SHARE), MAX_ANSWER_TOKENS)
        limit = min(max(len(reply.text) for reply in replies), room * MAX_CHARACTERS_PER_TOKEN)
        while True:
            texts = [min(each.text, cut(each.text, max(limit, 1)), key=len) for each in replies]
            pairs = zip(answers, texts, strict=True)
            messages = [each.as_message(each.reply.content(text)) for each, text in pairs]
            between = write(messages)
            length = len(between.ids)
            if length <= budget or limit <= 1:
                break
            limit = int(limit * min(0.95, (budget - fixed) / (length - fixed)))
        if length >= room:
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
