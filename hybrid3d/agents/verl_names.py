"""Lets a user's file import the names of tools and agent loops from verl's modules."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# Each of verl's modules, and the one of ours that has its names.
MODULES = {
    "verl.tools.base_tool": "hybrid3d.agents.tools",
    "verl.tools.schemas": "hybrid3d.agents.tools",
    "verl.tools.function_tool": "hybrid3d.agents.tools",
    "verl.experimental.agent_loop": "hybrid3d.agents",
    "verl.experimental.agent_loop.agent_loop": "hybrid3d.agents",
    "verl.experimental.agent_loop.tool_agent_loop": "hybrid3d.agents",
    "verl.experimental.agent_loop.tool_parser": "hybrid3d.agents.parsers",
    "verl.workers.rollout.replica": "hybrid3d.agents",
    "verl.utils.rollout_trace": __name__,
    "verl.utils.profiler": __name__,
}


def rollout_trace_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function unchanged, as hybrid3d has no tracing back end."""
    return function


@contextmanager
def simple_timer(name: str, timings: dict[str, float]) -> Iterator[None]:
    """Add the seconds that the block takes to `timings[name]`."""
    start = time.perf_counter()
    yield
    timings[name] = timings.get(name, 0.0) + time.perf_counter() - start


def install() -> None:
    """Make verl's modules for agents import as ours. If verl is installed, the rest of it stays."""
    if any(getattr(sys.modules.get(name), "stands_in", False) for name in MODULES):
        return
    installed = find_spec("verl") is not None
    for name, ours in MODULES.items():
        _add(name, installed).__getattr__ = _forward_to(ours)  # type: ignore[method-assign]


def _forward_to(module: str) -> Callable[[str], Any]:
    def get(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(import_module(module), name)

    return get


def _add(name: str, without_parents: bool) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(__path__=[], stands_in=True)
    parent, _, last = name.rpartition(".")
    if parent and not without_parents:
        setattr(sys.modules.get(parent) or _add(parent, False), last, module)
    return module
