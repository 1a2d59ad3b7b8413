"""Multi-turn episodes: tools, agent loops, MCP servers and OpenAI clients. See docs/agents.md.

The names are verl's. Each is imported on first use, so that a tool's process stays small.
"""

from importlib import import_module
from typing import Any

_NAMES = {
    "tools": "AgentData BaseTool OpenAIFunctionToolSchema ToolResponse function_tool",
    "loops": "AgentLoopBase AgentLoopMetrics AgentLoopOutput TokenOutput register",
    "parsers": "FunctionCall",
    "tool_agent": "ToolAgentLoop",
}
__all__ = " ".join(_NAMES.values()).split()


def __getattr__(name: str) -> Any:
    for module, names in _NAMES.items():
        if name in names.split():
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
