"""The episodes of `hybrid3d bench agent-1.5b`: turns of a fixed length, and a tool that sleeps.

The two steps after the warm-up give the floors. In the first no tool sleeps. In the second only the
episode whose tools sleep longest runs, and the others end after one token.
"""

import json
import random
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d.agents.loops import AgentLoopOutput
from hybrid3d.agents.parsers import FunctionCall, Parsed
from hybrid3d.agents.tool_agent import ToolAgentLoop
from hybrid3d.commands.bench.workloads import AGENT_FLOORS

TURN_TOKENS, MEDIAN_S = 128, 0.5


class Plan(NamedTuple):
    """What one episode does."""

    turn_tokens: int
    sleeps_s: list[float]


@cache
def sleeps(episodes: int, calls: int) -> list[list[float]]:
    """Return the seconds of each call of each of a step's episodes, the slowest episode first."""
    rng = random.Random(0)
    drawn = [[MEDIAN_S * rng.lognormvariate(0, 1) for _ in range(calls)] for _ in range(episodes)]
    return sorted(drawn, key=sum, reverse=True)


def plan(data: Any, rollout: Any, steps_done: int, group: int, sample: int) -> Plan:
    """Return the plan of an episode, under these two sections of the config."""
    episodes = data.train_batch_size * rollout.n
    place = (group * rollout.n + sample) % episodes
    floor = AGENT_FLOORS.get(steps_done)
    seconds = sleeps(episodes, rollout.multi_turn.max_assistant_turns - 1)[place][::-1]
    if not seconds or (floor == "slowest_episode" and place):
        return Plan(1, [])
    if floor == "instant_tools":
        seconds = [0.0] * len(seconds)
    return Plan(min(TURN_TOKENS, data.max_response_length // 8), seconds)


def add_plans(prompts: Path, data: Any, rollout: Any) -> None:
    """Write each row's plans into it, since an agent function is told nothing of the step."""
    rows = [json.loads(line) for line in prompts.read_text().splitlines()]
    with prompts.open("w") as file:
        for number, row in enumerate(rows):
            steps_done, group = divmod(number, data.train_batch_size)
            plans = [plan(data, rollout, steps_done, group, each) for each in range(rollout.n)]
            print(json.dumps(row | {"number": number, "episodes": plans}), file=file)


class Sleeper(ToolAgentLoop):
    """Takes every turn for a call of the tool, since random weights write none."""

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        steps_done, group = map(int, kwargs["uid"].split("-"))
        own = plan(self.data_config, self.rollout_config, steps_done, group, kwargs["session_id"])
        self._sleeps_s = own.sleeps_s
        return await super().run(sampling_params | {"max_tokens": own.turn_tokens}, **kwargs)

    def find_calls(self, ids: list[int], schemas: Sequence[dict[str, Any]]) -> Parsed:
        if not self._sleeps_s:
            return Parsed("", [], 0)
        arguments = json.dumps({"seconds": self._sleeps_s.pop(0)})
        return Parsed("", [FunctionCall(name="sleep", arguments=arguments)], 0)
