"""Agent loops for models with random weights, which write no tool calls."""

import asyncio
import json
from pathlib import Path

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.experimental.agent_loop.tool_parser import FunctionCall, Parsed


class Eager(ToolAgentLoop):
    """Takes most turns for a call."""

    def find_calls(self, ids, schemas):
        arguments = json.dumps({"text": "ab"[: ids[0] % 3], "seconds": 0.3 * (ids[0] % 7 == 0)})
        return Parsed("", [FunctionCall(name="note", arguments=arguments)] * bool(ids[0] % 5), 0)


class Forgetful(AgentLoopBase):
    """Starts each round from a prompt of its own, and has two turns in it."""

    def __init__(self, *args, rounds, **kwargs):
        super().__init__(*args, **kwargs)
        self.rounds = rounds

    async def run(self, sampling_params, **kwargs):
        outputs, params = [], sampling_params | {"max_tokens": 5}
        for number in range(1 + kwargs["session_id"] % self.rounds):
            messages = [{"role": "user", "content": "x" * (number + kwargs["session_id"] // 2 + 1)}]
            ids = prompt = await self.ct_build_initial_tokens(messages)
            mask = []
            for more in [], [{"role": "user", "content": "go on"}]:
                if more:
                    merged, mask, _ = await self.ct_merge_context_msg([], more, ids, mask)
                    ids = merged.token_ids
                turn = await self.server_manager.generate(
                    request_id="one", prompt_ids=ids, sampling_params=params
                )
                merged, mask, _ = await self.ct_merge_assistant_token(ids, turn.token_ids, mask)
                ids = merged.token_ids
            own = {"prompt_ids": prompt, "response_ids": ids[len(prompt) :], "response_mask": mask}
            outputs.append(AgentLoopOutput(**own, metrics={}, reward_score=sum(ids) % 7 / 7))
        return outputs


@register("faulty")
class Faulty(AgentLoopBase):
    async def run(self, sampling_params, **kwargs):
        prompt = await self.ct_build_initial_tokens(kwargs["raw_prompt"])
        turn = await self.server_manager.generate("one", prompt, sampling_params)
        ids, how = turn.token_ids, kwargs["how"]
        if how == "retokenize":
            ids = self.tokenizer.encode(self.tokenizer.decode(ids), add_special_tokens=False)
        if how == "raise":
            raise KeyError("no luck")
        if how == "hang":
            await asyncio.sleep(600)
        return AgentLoopOutput(prompt_ids=prompt, response_ids=ids, response_mask=[1] * len(ids))


@register("hasty")
class Hasty(AgentLoopBase):
    """Asks for two turns at once, and ends with the first. It notes the fate of the other."""

    async def run(self, sampling_params, **kwargs):
        prompt = await self.ct_build_initial_tokens(kwargs["raw_prompt"])
        asked = (self.server_manager.generate(name, prompt, sampling_params) for name in "ab")
        first, second = map(asyncio.ensure_future, asked)
        second.add_done_callback(lambda task: Path(kwargs["note"]).write_text(repr(task)))
        ids = (await first).token_ids
        return AgentLoopOutput(prompt_ids=prompt, response_ids=ids, response_mask=[1] * len(ids))
