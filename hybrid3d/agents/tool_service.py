"""This is what a tool's worker runs: it loads the user's tools, and calls one at a time.

So a call may block, use signals, or end its process, and a call that hangs can be killed, all
without touching another.
"""

import asyncio
import pickle
from functools import cached_property
from typing import Any, NamedTuple

from hybrid3d.agents.replies import Reply, failure, shortened
from hybrid3d.agents.tool_files import ToolList, call_tool, load_tools, schema_of
from hybrid3d.agents.tools import AgentData, BaseTool, FunctionTool
from hybrid3d.masking import mask
from hybrid3d.workers.messages import Service


class Description(NamedTuple):
    schemas: list[dict[str, Any]]
    with_calc_reward: list[str]  # the tools that define that method themselves
    functions: list[str]  # the tools that are plain functions, which see nothing of their episode


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    data: AgentData


class Outcome(NamedTuple):
    """This is a call's reply, with what the call has done to `extra_fields` and to its tool."""

    reply: Reply
    changed_fields: dict[str, Any]
    removed_fields: set[str]
    keeps_state: bool


class ToolService(Service):
    """This calls tools by name. Whatever a tool raises becomes its reply."""

    def __init__(self, listed: ToolList | None, settings: dict[str, Any]) -> None:
        """`settings` has the keys under `multi_turn`."""
        self._tools = load_tools(listed, settings["function_tool_path"])
        self._settings = settings

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """Return the worker's own event loop, which exists only after the fork."""
        return asyncio.get_event_loop()

    def describe(self) -> Description:
        schemas = [schema_of(tool) for tool in self._tools.values()]
        names = [name for name, tool in self._tools.items() if _has_own_calc_reward(tool)]
        functions = [name for name, tool in self._tools.items() if isinstance(tool, FunctionTool)]
        return Description(schemas, names, functions)

    def call(self, payload: ToolCall) -> Outcome:
        tool = self._tools[payload.name]
        data = payload.data
        before = {key: pickle.dumps(value) for key, value in data.extra_fields.items()}
        items_held = _items_held(tool)
        try:
            reply = call_tool(tool, payload.arguments, data, self._loop)
            changed = _changed(data.extra_fields, before)
            removed = before.keys() - data.extra_fields.keys()
        except (Exception, asyncio.CancelledError) as error:
            reply = failure(payload.name, "tool_errors", error)
            changed = {}
            removed = set()
        reply = reply._replace(text=mask(reply.text))
        reply = shortened(reply, self._settings)
        return Outcome(reply, changed, removed, keeps_state=_items_held(tool) > items_held)


def _has_own_calc_reward(tool: Any) -> bool:
    return getattr(type(tool), "calc_reward", BaseTool.calc_reward) is not BaseTool.calc_reward


def _changed(fields: dict[str, Any], pickles: dict[str, bytes]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if pickle.dumps(value) != pickles.get(key)}


def _items_held(tool: Any) -> int:
    """Count the items in a tool's own containers, which grow if it keeps state between calls."""
    return sum(len(each) for each in vars(tool).values() if isinstance(each, dict | list | set))
