"""The agent loop of an environment's rows: reset, the turns of `tool_agent`, a score, and close."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from hybrid3d.agents.environments.base import Environment, EnvironmentFailed, Instance, Opening
from hybrid3d.agents.episode import Episode
from hybrid3d.agents.loops import AgentLoopOutput
from hybrid3d.agents.parsers import FunctionCall, Parsed
from hybrid3d.agents.replies import Reply, shortened
from hybrid3d.agents.tool_agent import Answer, ToolAgentLoop
from hybrid3d.agents.toolbox import Toolbox
from hybrid3d.agents.tools import AgentData
from hybrid3d.batch.trajectory import PROMPT_MESSAGES
from hybrid3d.chat.messages import Message
from hybrid3d.chat.splicing import first_ids
from hybrid3d.config.schema import Agent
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
            messages = with_opening(kwargs["raw_prompt"], opening)
            ids = first_ids(episode.chat, messages, list(offered.values()) or None, prompt.messages)
            data = AgentData(episode.id, list(messages), kwargs["tools_kwargs"])
            output = await self.take_turns(sampling_params, ids, offered, data)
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


def with_opening(messages: list[Message], opening: Opening) -> list[Message]:
    """Return a row's messages with what `reset` has returned. Text joins the last, as in TRL."""
    *earlier, last = messages
    is_empty = not (earlier or last.get("content"))
    if is_empty and not opening:
        raise EnvironmentFailed("the row has no prompt, and the environment's reset gave none")
    if isinstance(opening, list):
        added = read_messages("reset", {"result": opening}, "result", False, key="its result")
        return mask_data(added) if is_empty else [*messages, *mask_data(added)]
    text = mask(opening or "").encode(errors="replace").decode()
    return [*earlier, last | {"content": (last.get("content") or "") + text}]


def _users_message(text: str) -> Message:
    return {"role": "user", "content": text}
