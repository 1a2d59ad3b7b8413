"""Finds the agent loops and the agent function that a job's config names."""

import logging
import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hybrid3d.agents import verl_names
from hybrid3d.agents.environments.base import Environment
from hybrid3d.agents.loops import REGISTERED
from hybrid3d.agents.tool_agent import ToolAgentLoop
from hybrid3d.chat.format import FORMAT_KEY, ChatFormat
from hybrid3d.chat.splicing import ids_after_turn
from hybrid3d.config.environments import DEFAULT_NAME
from hybrid3d.config.schema import Rollout
from hybrid3d.config.secrets import with_environment
from hybrid3d.config.yaml_file import read_yaml_value
from hybrid3d.data.prompts import AGENT_FUNCTION, SINGLE_TURN, Agents
from hybrid3d.errors import InputError
from hybrid3d.imports import binding_problem, choose, load_class

log = logging.getLogger(__name__)

SECTION = "actor_rollout_ref.rollout.agent"


def load_loops(config_path: str | None) -> dict[str, Callable[..., Any]]:
    """Return the constructor of each agent loop by name, with its entry's further keys bound."""
    verl_names.install()
    listed: dict[str, Callable[..., Any]] = {}
    if config_path:
        path = Path(config_path).expanduser()
        if not isinstance(entries := read_yaml_value(path), list):
            raise InputError(f"{path}: expected a list of loops, each with a name and a _target_")
        for number, entry in enumerate(entries, 1):
            match entry:
                case {"name": str(name), "_target_": str(target)}:
                    loop = load_class(target, path.parent, f"{path}, loop {number}")
                    options = {key: value for key, value in entry.items() if key != "_target_"}
                    options = with_environment(options, f"{path}, loop {number}")
                    listed[name] = partial(loop, **options)
                case _:
                    raise InputError(f"{path}, loop {number} needs a name and a _target_")
    return {"tool_agent": ToolAgentLoop} | REGISTERED | listed


def load_agent_function(name: str) -> Callable[..., Any]:
    if ":" not in name and "." not in name:
        raise InputError(f"{SECTION}.function must be FILE.py:NAME or MODULE.NAME")
    # By default the OpenAI Agents SDK sends every prompt and answer to OpenAI, as a trace.
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
    function = choose({}, name, f"{SECTION}.function")
    if problem := binding_problem(function, row=None, base_url=None, api_key=None):
        raise InputError(
            f"{SECTION}.function: {problem}; it is called with the keywords row, base_url, api_key"
        )
    return function


def check_agents(
    config: Rollout,
    loops: Collection[str],
    tools: Mapping[str, dict[str, Any]],
    environments: Mapping[str, Environment],
    chat: ChatFormat,
) -> Agents:
    """Return what rows may ask for, or raise if the config or the chat template cannot work."""
    default = AGENT_FUNCTION if config.agent.function else config.agent.default_agent_loop
    if config.agent.environment and DEFAULT_NAME in environments:
        default = DEFAULT_NAME
    names = [*loops, *[AGENT_FUNCTION] * bool(config.agent.function)]
    if default not in (None, SINGLE_TURN, *names):
        known = ", ".join([SINGLE_TURN, *names])
        raise InputError(f"{SECTION}.default_agent_loop={default!r:.200} is not one of {known}")
    schemas = list(tools.values())
    for environment in environments.values():
        schemas += environment.schemas.values()
    if schemas:
        _check_the_template_takes(schemas, chat)
    return Agents(default or SINGLE_TURN, names, tools, list(environments))


def _check_the_template_takes(schemas: list[dict[str, Any]], chat: ChatFormat) -> None:
    """Raise unless an episode can describe these tools, read a call, and show its reply."""
    chat.require_calls()
    question = [{"role": "user", "content": "?"}]
    ids_after_turn(chat, 0, question, [{"role": "tool", "content": "a reply"}], schemas)
    if not chat.describes_tools:
        log.warning(
            "the chat template does not describe tools, so the model knows only the calls "
            "that the prompts show; docs/agents.md has an example"
        )
    elif not chat.writes_calls:
        log.warning(
            f"the chat template writes no calls, so it cannot prove their format; they are read as "
            f"{chat.call_format}, which {FORMAT_KEY} can change"
        )
    if chat.reply_notice:
        log.warning(chat.reply_notice)
