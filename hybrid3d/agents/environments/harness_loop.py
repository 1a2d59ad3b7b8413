"""The agent loop of an environment that has an agent of its own, which calls our endpoint."""

from copy import deepcopy
from typing import Any

from hybrid3d.agents.environments.base import Environment, EnvironmentFailed
from hybrid3d.agents.environments.loop import report_closing
from hybrid3d.agents.loops import AgentLoopBase, AgentLoopOutput
from hybrid3d.agents.openai_agent import run_function
from hybrid3d.batch.trajectory import PROMPT_MESSAGES


class HarnessLoop(AgentLoopBase):
    """Waits for a place in the environment, and then runs its `play` as an agent function."""

    def __init__(self, environment: Environment, endpoint: Any, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._environment = environment
        self._endpoint = endpoint

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> list[AgentLoopOutput]:
        episode = self.server_manager
        config = self._environment.config
        row = deepcopy(dict(episode.prompt.columns))
        async with self._environment.instance() as instance:
            async with episode.waiting():
                await instance.reset(row)
            outputs, score, _ = await run_function(
                instance.play, row, episode, self._endpoint, config.multi_turn
            )
        if score is None:
            raise EnvironmentFailed("it ended at a limit, and its environment gave no score")
        report_closing(instance, episode, config.agent)
        outputs[-1].reward_score = score
        shown = episode.chat.decode(outputs[0].prompt_ids, skip_special_tokens=True)
        outputs[-1].extra_fields[PROMPT_MESSAGES] = [{"role": "user", "content": shown}]
        return outputs
