"""The episodes of `hybrid3d bench agent-1.5b`: turns of a fixed length, and a tool that sleeps.

The two steps after the warm-up give the floors. In the first no tool sleeps. In the second only the
episode whose tools sleep longest runs, and the others end after one token.
"""

import json
import random
from collections.abc import Sequence
from functools import cache
from typing import Any

from hybrid3d.agents.loops import AgentLoopOutput
from hybrid3d.agents.parsers import FunctionCall, Parsed
from hybrid3d.agents.tool_agent import ToolAgentLoop
from hybrid3d.commands.bench.workloads import AGENT_FLOORS

TURN_TOKENS, MEDIAN_S = 128, 0.5


@cache
def sleeps(episodes: int, calls: int) -> list[list[float]]:
    """Return the seconds of each call of each of a step's episodes, the slowest episode first."""
    rng = random.Random(0)
    drawn = [[MEDIAN_S * rng.lognormvariate(0, 1) for _ in range(calls)] for _ in range(episodes)]
    return sorted(drawn, key=sum, reverse=True)


class Sleeper(ToolAgentLoop):
    """Takes every turn for a call of the tool, since random weights write none."""

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        steps_done, group = map(int, kwargs["uid"].split("-"))
        rollout, floor = self.rollout_config, AGENT_FLOORS.get(steps_done)
        episodes = self.data_config.train_batch_size * rollout.n
        place = (group * rollout.n + kwargs["session_id"]) % episodes
        seconds = sleeps(episodes, rollout.multi_turn.max_assistant_turns - 1)[place]
        self._seconds = [each * (floor != "instant_tools") for each in seconds]
        if floor == "slowest_episode" and place:
            self._seconds = []
        tokens = min(TURN_TOKENS, rollout.response_length // 8) if self._seconds else 1
        return await super().run(sampling_params | {"max_tokens": tokens}, **kwargs)

    def find_calls(self, ids: list[int], schemas: Sequence[dict[str, Any]]) -> Parsed:
        arguments = [json.dumps({"seconds": self._seconds.pop()})] if self._seconds else []
        return Parsed("", [FunctionCall(name="sleep", arguments=each) for each in arguments], 0)
