"""The tools of a user's files run in a worker pool, with a process for each call under way."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from hybrid3d.agents.replies import Reply, warn_once
from hybrid3d.agents.tool_files import SECTION, read_tool_list
from hybrid3d.agents.tool_service import Description, Outcome, ToolCall, ToolService
from hybrid3d.agents.tools import AgentData
from hybrid3d.config.schema import MultiTurn
from hybrid3d.errors import RunError
from hybrid3d.workers.calls import Call
from hybrid3d.workers.pool import WorkerPool
from hybrid3d.workers.starters import ForkingStarter


class FileTools:
    """This calls the tools of `tool_config_path` and `function_tool_path`."""

    def __init__(self, config: MultiTurn) -> None:
        listed = read_tool_list(config.tool_config_path) if config.tool_config_path else None
        starter = ForkingStarter(
            partial(ToolService, listed, config.model_dump()),
            loading=f"{SECTION}: importing the tools",
            limit_key=f"{SECTION}.max_concurrent_calls",
        )
        self._pool = WorkerPool(starter, min_workers=0, max_workers=config.max_concurrent_calls)
        self._functions: list[str] = []

    async def schemas(self) -> list[dict[str, Any]]:
        """Load the tools, and return their descriptions."""
        description: Description = await self._pool.start()
        self._functions = description.functions
        for name in description.with_calc_reward:
            warn_once(
                f"the tool {name} has a calc_reward method, which nothing calls, as in verl; "
                "return the reward from execute, and add up extra_info['tool_rewards'] in the "
                "reward function"
            )
        return description.schemas

    async def call(
        self, name: str, arguments: dict[str, Any], data: AgentData, timeout_s: float
    ) -> Reply:
        """Call a tool once, and apply its changes to the episode's `extra_fields`.

        It raises a TimeoutError, or a ConnectionError if the process dies. A call that is
        cancelled kills its process.
        """
        messages = [] if name in self._functions else data.messages  # Their images may be large.
        call = Call(ToolCall(name, arguments, replace(data, messages=messages)), timeout_s)
        fields = data.extra_fields
        before = deepcopy(fields)
        try:
            outcome: Outcome = await self._pool.run(call)
        except RunError as error:
            raise RunError(f"the tool {name} cannot go on: {error}") from error
        if outcome.keeps_state:
            warn_once(
                f"the tool {name} keeps data in itself after a call, but an episode's next call "
                "may run in another process; keep an episode's state in agent_data.extra_fields"
            )
        for key, value in outcome.changed_fields.items():
            fields[key] = _merged(before.get(key), fields.get(key), value)
        for key in outcome.removed_fields:
            fields.pop(key, None)
        return outcome.reply

    def close(self) -> None:
        """Kill every process of the tools, and whatever they have started."""
        self._pool.close()


def _merged(before: Any, now: Any, returned: Any) -> Any:
    """Apply a call's change of a field to its value `now`, which a parallel call may have changed.

    What either has added to a list or to a dict is kept. Otherwise the last wins.
    """
    if isinstance(now, list) and isinstance(returned, list):
        known = before if isinstance(before, list) else []
        added = now[len(known) :]
        return returned[: len(known)] + added + returned[len(known) :]
    if isinstance(now, dict) and isinstance(returned, dict):
        known_keys = before if isinstance(before, dict) else {}
        return {key: value for key, value in now.items() if key not in known_keys} | returned
    return returned
