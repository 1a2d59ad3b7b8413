"""The agent loop of an environment's rows: reset, the turns of `tool_agent`, a score, and close."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from hybrid3d.agents.environments.base import Environment, EnvironmentFailed, Instance, Opening
from hybrid3d.agents.episode import Episode
from hybrid3d.agents.image_reader import ImageReader
from hybrid3d.agents.loops import AgentLoopOutput
from hybrid3d.agents.parsers import FunctionCall, Parsed
from hybrid3d.agents.replies import Content, Reply, shortened
from hybrid3d.agents.tool_agent import Answer, ToolAgentLoop
from hybrid3d.agents.toolbox import Toolbox
from hybrid3d.agents.tools import AgentData
from hybrid3d.batch.trajectory import PROMPT_MESSAGES
from hybrid3d.chat.messages import Message, joined, parts_of, text_part
from hybrid3d.config.schema import Agent
from hybrid3d.data.images import handle_in
from hybrid3d.data.messages import read_messages
from hybrid3d.masking import mask, mask_data


class EnvironmentLoop(ToolAgentLoop):
    """Runs an episode with the tools of its own instance, beside those of the job."""

    _instance: Instance

    def __init__(self, environment: Environment, toolbox: Toolbox, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._environment = environment
        self._toolbox = toolbox

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        episode = self.server_manager
        prompt = episode.prompt
        offered = episode.offered_tools() | self._environment.schemas
        # An instance has time limits of its own, and waiting for a place has none.
        async with episode.waiting(), self._environment.instance() as self._instance:
            opening = await self._instance.reset(deepcopy(dict(prompt.columns)))
            messages = await with_opening(kwargs["raw_prompt"], opening, episode.reader)
            context = episode.context_of(messages, list(offered.values()) or None)
            data = AgentData(episode.id, list(messages), kwargs["tools_kwargs"])
            output = await self.take_turns(sampling_params, context, offered, data)
            output.reward_score = await self._instance.score(data.messages)
        output.extra_fields[PROMPT_MESSAGES] = messages
        report_closing(self._instance, episode, self._environment.config.agent)
        return output

    async def respond(
        self, parsed: Parsed, offered: Mapping[str, Any], data: AgentData, is_last: bool
    ) -> list[Answer]:
        """Act on every turn. Even the last one's calls may change the state that is scored."""
        if offered:
            answers = await super().respond(parsed, offered, data, is_last=False)
        else:
            answers = []
        if not answers and (reply := await self._instance.step(parsed.content)):
            reply = reply._replace(text=mask(reply.text))
            reply = shortened(reply, self.rollout_config.multi_turn)
            self.server_manager.events.update(reply.events)
            answers = [Answer(reply, _users_message)]
        return [] if self._instance.is_done else answers

    async def call_tool(
        self, call: FunctionCall, offered: Mapping[str, Any], data: AgentData
    ) -> Reply:
        if call.name not in self._environment.schemas:
            return await super().call_tool(call, offered, data)
        reply = await self._toolbox.call(call, offered, data, self._instance.call)
        self.server_manager.events.update(["tool_calls", *reply.events])
        return reply


def report_closing(instance: Instance, episode: Episode, config: Agent) -> None:
    """Count a `close` that has failed. The episode was scored before it, and so is kept."""
    if instance.close_problem is None:
        return
    if config.on_failure == "stop":
        raise EnvironmentFailed(instance.close_problem)
    episode.events["close_errors"] += 1


async def with_opening(
    messages: list[Message], opening: Opening, reader: ImageReader
) -> list[Message]:
    """Return a row's messages with what `reset` has returned. Parts join the last, as in TRL."""
    *earlier, last = messages
    is_empty = not (earlier or last.get("content"))
    if is_empty and not opening:
        raise EnvironmentFailed("the row has no prompt, and the environment's reset gave none")
    if not isinstance(opening, list):
        parts = [text_part(mask(opening or "").encode(errors="replace").decode())]
    elif opening and all(map(_is_part, opening)):
        (message,) = await _read([_users_message(opening)], reader)
        parts = parts_of(message)
    else:
        added = await _read(opening, reader)
        return added if is_empty else [*messages, *added]
    return [*earlier, last | {"content": joined([*parts_of(last), *parts], "")}]


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and "type" in item and "role" not in item


async def _read(messages: list[Any], reader: ImageReader) -> list[Message]:
    row = {"result": await reader.messages("reset", messages)}
    checked = read_messages("reset", row, "result", False, "its result", read_image=handle_in)
    return mask_data(checked)


def _users_message(content: Content) -> Message:
    return {"role": "user", "content": content}
