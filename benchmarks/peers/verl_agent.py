"""verl generates with these loops where its own would not do a workload's work."""

import asyncio
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from benchmarks.peers.common import RESPONSES, WORKLOAD
from hybrid3d.commands.bench.agent import TURN_TOKENS, sleeps
from hybrid3d.commands.bench.tools import sleep


class Limited(SingleTurnAgentLoop):
    """Gives each response the length that its row has for it."""

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        length = int(kwargs["max_response_length"][kwargs["session_id"]])
        return await super().run(sampling_params | {"max_tokens": length}, **kwargs)


class Sleeper(AgentLoopBase):
    """Plays the episodes of agent-1.5b.

    It does less than hybrid3d: it sleeps on the event loop, and appends a reply's ids as they are.
    """

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        place = (int(kwargs["index"]) * WORKLOAD.samples + kwargs["session_id"]) % RESPONSES
        turns = self.rollout_config.multi_turn.max_assistant_turns
        waits = list(sleeps(RESPONSES, turns - 1)[place])
        prompt = await self.ct_build_initial_tokens(list(kwargs["raw_prompt"]))
        request, reply = uuid4().hex, self.tokenizer.encode(sleep(0))
        ids, mask, log_probs = [], [], []
        while True:
            turn = await self.server_manager.generate(
                request_id=request,
                prompt_ids=prompt + ids,
                sampling_params=sampling_params | {"max_tokens": TURN_TOKENS},
            )
            ids += turn.token_ids
            mask += [1] * len(turn.token_ids)
            log_probs += turn.log_probs or [0.0] * len(turn.token_ids)
            if not waits:
                break
            await asyncio.sleep(waits.pop())
            ids += reply
            mask += [0] * len(reply)
            log_probs += [0.0] * len(reply)
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=ids,
            response_mask=mask,
            response_logprobs=log_probs if turn.log_probs else None,
            num_turns=2 * turns,
            metrics={},
            extra_fields=turn.extra_fields,
        )
