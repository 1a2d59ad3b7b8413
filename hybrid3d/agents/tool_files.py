"""Loads a user's tools from verl's YAML file and from a file of functions, and calls them."""

import asyncio
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d.agents import verl_names
from hybrid3d.agents.pictures import Part, portable, portable_parts
from hybrid3d.agents.replies import Reply
from hybrid3d.agents.tools import (
    FUNCTION_TOOLS,
    AgentData,
    FunctionTool,
    OpenAIFunctionToolSchema,
    ToolResponse,
)
from hybrid3d.chat.messages import text_part
from hybrid3d.config.secrets import with_environment
from hybrid3d.config.yaml_file import read_yaml
from hybrid3d.errors import InputError, describe_exception
from hybrid3d.imports import load_class, load_module

SECTION = "actor_rollout_ref.rollout.multi_turn"


class ToolList(NamedTuple):
    """The entries of verl's YAML file of tools, with the environment's values filled in."""

    path: Path
    entries: list[Any]


def read_tool_list(yaml_path: str) -> ToolList:
    """Read verl's YAML file of tools, and have the secrets in it masked from now on."""
    path = Path(yaml_path).expanduser()
    entries = read_yaml(path).get("tools")
    if not (entries and isinstance(entries, list)):
        raise InputError(f"{path}: expected a list under `tools`")
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, dict) and "config" in entry:
            entry["config"] = with_environment(entry["config"], f"{path}, tool {number}")
    return ToolList(path, entries)


def load_tools(listed: ToolList | None, functions_path: str | None) -> dict[str, Any]:
    """Return each `BaseTool` and `FunctionTool` of the two files, by name."""
    verl_names.install()
    found = _from_list(*listed) if listed else []
    if functions_path:
        load_module(functions_path, f"{SECTION}.function_tool_path")
        if not FUNCTION_TOOLS:
            raise InputError(f"{functions_path} has no function under @function_tool")
        found += FUNCTION_TOOLS
    tools: dict[str, Any] = {}
    for tool in found:
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"{SECTION}: two tools are named {tool.name!r}")
    return tools


def _from_list(path: Path, entries: list[Any]) -> list[Any]:
    tools = []
    for number, entry in enumerate(entries, 1):
        where = f"{path}, tool {number}"
        match entry:
            case {"config": {"type": "mcp"}}:
                raise InputError(f"{where}: give MCP servers in {SECTION}.mcp_config_path")
            case {"class_name": str(name)}:
                kind = load_class(name, path.parent, where)
            case _:
                raise InputError(f"{where} needs a class_name")
        try:
            schema = entry.get("tool_schema")
            schema = schema and OpenAIFunctionToolSchema.model_validate(schema)
            tools.append(kind(config=entry.get("config") or {}, tool_schema=schema))
        except Exception as error:
            raise InputError(f"{where}: {describe_exception(error)}") from error
    return tools


def schema_of(tool: Any) -> dict[str, Any]:
    """Return a tool's description for the chat template."""
    schema = tool.schema if isinstance(tool, FunctionTool) else tool.tool_schema
    if schema is None:
        where = f"{SECTION}.function_tool_path: {tool.name}"
        return schema_of_function(tool.name, tool.function, where)
    return _named(schema, tool.name)


def schema_of_function(name: str, function: Callable[..., Any], where: str) -> dict[str, Any]:
    """Describe a function or a method from its type hints and its docstring."""
    from transformers.utils import get_json_schema

    try:
        described = get_json_schema(function)
    except Exception as error:
        raise InputError(f"{where}: {error}") from error
    described["function"].pop("return", None)
    return _named(OpenAIFunctionToolSchema.model_validate(described), name)


def _named(schema: Any, name: str) -> dict[str, Any]:
    result = schema.model_dump(exclude_unset=True, exclude_none=True)
    result["function"]["name"] = name
    return result


def call_tool(
    tool: Any, arguments: dict[str, Any], data: AgentData, loop: asyncio.AbstractEventLoop
) -> Reply:
    """Call a tool, on `loop` if it is asynchronous."""
    if isinstance(tool, FunctionTool):
        result = tool.function(**arguments)
    else:
        result = _create_execute_release(tool, arguments, data)
    if inspect.isawaitable(result):
        result = loop.run_until_complete(result)
    return reply_of(result)


def reply_of(result: Any) -> Reply:
    """Return the text, the images and the reward in what a tool has returned."""
    reply, reward, *_ = (*result, 0.0) if isinstance(result, tuple) else (result, 0.0)
    if isinstance(reply, ToolResponse):
        return Reply.of(_parts_of(reply), float(reward or 0))
    if parts := portable_parts(reply):
        return Reply.of(parts, float(reward or 0))
    if isinstance(reply, dict | list):
        reply = json.dumps(reply, ensure_ascii=False, default=str)
    return Reply(str(reply), float(reward or 0))


def _parts_of(response: ToolResponse) -> list[Part]:
    if response.video:
        raise ValueError("hybrid3d does not support video")
    images = [{"type": "image", "image": portable(each)} for each in response.image or []]
    return [*images, text_part(response.text)] if response.text else images


async def _create_execute_release(tool: Any, arguments: dict[str, Any], data: AgentData) -> Any:
    options = (data.tools_kwargs.get(tool.name) or {}).get("create_kwargs") or {}
    instance, _ = await tool.create(create_kwargs=options)
    try:
        return await tool.execute(instance, arguments, agent_data=data)
    finally:
        await tool.release(instance)
