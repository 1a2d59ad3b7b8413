"""verl runs the episodes of `hybrid3d bench agent-1.5b` with this loop.

It does less than hybrid3d's: it sleeps on the event loop, and appends a reply's ids as they are.
"""

import asyncio
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from benchmarks.peers.common import RESPONSES, WORKLOAD
from hybrid3d.commands.bench.agent import TURN_TOKENS, sleeps
from hybrid3d.commands.bench.tools import sleep


class Sleeper(AgentLoopBase):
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
