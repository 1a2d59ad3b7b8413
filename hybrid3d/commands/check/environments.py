"""Tries each environment as an episode would, but with no model: reset, calls, score and close."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from hybrid3d.agents.environments.base import Environment, EnvironmentFailed
from hybrid3d.agents.environments.loop import with_opening
from hybrid3d.agents.image_reader import ImageReader
from hybrid3d.agents.parsers import FunctionCall
from hybrid3d.agents.runner import Runner
from hybrid3d.agents.tools import AgentData
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.splicing import first_ids
from hybrid3d.commands.check.common import show
from hybrid3d.data.prompts import Prompt, selected_tools
from hybrid3d.errors import InputError

Calls = Sequence[Sequence[str]]  # Each is a tool's name and its arguments as JSON.


def try_environments(
    runner: Runner, chat: ChatFormat, prompts: list[Prompt], calls: Calls, limit: int
) -> list[str]:
    """Play the first row of each environment, and return warnings, or raise an InputError.

    Only the user's `calls` are made, since made-up ones could do harm in a real sandbox.
    """
    warnings = []
    for name, environment in runner.environments.items():
        prompt = next((each for each in prompts if each.agent == name), None)
        if prompt is None:
            warnings.append(f"no row uses the environment {name}.")
        elif not environment.needs_endpoint:
            try:
                length, opening = runner.wait_for(_play(runner, environment, chat, prompt, calls))
                second_opening = runner.wait_for(_reset(environment, prompt))
            except EnvironmentFailed as error:
                raise InputError(f"{prompt.where}: {error}") from None
            if second_opening != opening:
                warnings.append(
                    f"reset gave {prompt.where} another prompt the second time. GRPO compares the "
                    "episodes of a row, so draw the task from its seed or its other columns."
                )
            if length > limit:
                warnings.append(
                    f"after reset, {prompt.where} has {length} tokens. That is over "
                    f"data.max_prompt_length={limit}, and leaves less room for the response."
                )
    return warnings


async def _reset(environment: Environment, prompt: Prompt) -> Any:
    async with environment.instance() as instance:
        return await instance.reset(deepcopy(dict(prompt.columns)))


async def _play(
    runner: Runner, environment: Environment, chat: ChatFormat, prompt: Prompt, calls: Calls
) -> tuple[int, Any]:
    """Show what the model would see and earn. Return its prompt's length, and what reset gave."""
    tools = selected_tools(prompt, runner.agents.tools) | environment.schemas
    async with environment.instance() as instance:
        opening = await instance.reset(deepcopy(dict(prompt.columns)))
        messages = await with_opening(prompt.messages, opening, ImageReader(chat.processor))
        ids = first_ids(chat, messages, list(tools.values()) or None, prompt.messages)
        title = f"{prompt.where}, as the model sees it after reset, in {len(ids)} tokens"
        show("prompt", f"{title}:\n{chat.decode(ids)}")
        data = AgentData("check", messages, {})
        made = [(name, arguments) for name, arguments in calls if name in environment.schemas]
        for name, arguments in made:
            call = FunctionCall(name=name, arguments=arguments)
            reply = await runner.toolbox.call(call, tools, data, instance.call)
            show("tool", f"{name}({arguments}) replies {reply.text!r:.500}")
            if set(reply.events) - {"truncated_replies"}:
                raise InputError(f"the tool {name} failed: {reply.text}")
        score = await instance.score([*messages, {"role": "assistant", "content": ""}])
    if instance.close_problem:
        raise EnvironmentFailed(instance.close_problem)
    show("reward", _describe(score, environment, bool(made)))
    return len(ids), opening


def _describe(score: dict[str, Any] | None, environment: Environment, has_called: bool) -> str:
    if score is None:
        return "the environment gives none, so the reward function scores its episodes"
    if has_called:
        return f"{score} after those calls"
    text = f"{score} for an episode that does nothing"
    if environment.schemas:
        text += f"; --call NAME JSON tries {', '.join(environment.schemas)}"
    return text
