"""verl's `tool_agent`: the model and its tools take turns, until it calls none or meets a limit."""

import asyncio
import json
import time
from collections.abc import Sequence
from math import inf
from typing import Any

from hybrid3d.agents.loops import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, register
from hybrid3d.agents.parsers import FunctionCall, Parsed, parse
from hybrid3d.agents.tools import AgentData
from hybrid3d.data.messages import Message


@register("tool_agent")
class ToolAgentLoop(AgentLoopBase):
    """Runs an episode with the job's tools. A subclass may override `find_calls`."""

    def find_calls(self, ids: list[int], schemas: Sequence[dict[str, Any]]) -> Parsed:
        """Return the content and the tool calls of a sampled turn."""
        text = self.server_manager.chat.text(ids)
        return parse(text, self.rollout_config.multi_turn.format, schemas)

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        episode, limits = self.server_manager, self.rollout_config.multi_turn
        offered = episode.offered_tools()
        schemas, prompt = list(offered.values()), episode.prompt_ids_with(list(offered.values()))
        data = AgentData(episode.id, list(kwargs["raw_prompt"]), kwargs["tools_kwargs"])
        ids, mask, rewards, metrics = list[int](), list[int](), list[float](), AgentLoopMetrics()
        answers = replies = 0
        while True:
            turn = await episode.generate(episode.id, prompt + ids, sampling_params)
            ids, mask = ids + turn.token_ids, mask + [1] * len(turn.token_ids)
            answers += 1
            if limits_reached(limits, answers, replies) or len(ids) >= episode.max_tokens:
                break
            content, calls, broken = self.find_calls(turn.token_ids, schemas)
            most = limits.max_parallel_calls or len(calls)
            calls, dropped = calls[:most], calls[most:]
            episode.events.update(broken_calls=broken, dropped_calls=len(dropped))
            if not calls:
                break
            data.messages.append(_assistant_message(content, calls))
            start = time.perf_counter()
            results = await asyncio.gather(*(episode.call_tool(c, offered, data) for c in calls))
            metrics.tool_calls += time.perf_counter() - start
            rewards += [reply.reward for reply in results]
            messages = [{"role": "tool", "content": reply.text} for reply in results]
            between = episode.chat.after_turn(ids[-1], messages, schemas)
            room = min(episode.max_tokens, self.rollout_config.max_model_len - len(prompt))
            if len(ids) + len(between) >= room:
                episode.reached_limit = True
                break
            ids, mask, replies = ids + between, mask + [0] * len(between), replies + 1
            data.messages += messages
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=ids,
            response_mask=mask,
            metrics=metrics,
            num_turns=answers + replies + 1,
            extra_fields=data.extra_fields | {"tool_rewards": rewards, "turn_scores": []},
        )


def limits_reached(limits: Any, answers: int, replies: int) -> bool:
    """Tell whether an episode has had all the turns that the keys under `multi_turn` allow."""
    return answers >= (limits.max_assistant_turns or inf) or replies >= (
        limits.max_user_turns or inf
    )


def _assistant_message(content: str, calls: list[FunctionCall]) -> Message:
    functions = ({"name": call.name, "arguments": json.loads(call.arguments)} for call in calls)
    tool_calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": content, "tool_calls": tool_calls}
