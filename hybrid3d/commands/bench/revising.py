"""The episodes of `hybrid3d bench turns-smollm2`: the model explains a passage, and then revises.

The passages are from Python's language reference, which every Python carries for `help`.
"""

import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from hybrid3d.agents.loops import AgentLoopBase, AgentLoopOutput
from hybrid3d.chat.tokenizer import load_tokenizer

TASK = "{passage}\n\nExplain the passage above, and quote its most important sentences."
FOLLOW_UPS = (
    "Rewrite your answer for a beginner. Keep the quotations.",
    "Check your answer against the passage, and give the corrected answer in full.",
)
TASK_SHARE = 0.1  # of a prompt's tokens, left for the task and the chat template


def write_passages(path: Path, count: int, model: Path, prompt_tokens: int) -> None:
    """Write prompts whose passages start at evenly spaced places in the reference."""
    tokenizer = load_tokenizer(model, trust_remote_code=False)
    text = "\n\n".join(dict.fromkeys(topics.values()))
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    length = int(prompt_tokens * (1 - TASK_SHARE))
    with path.open("w") as file:
        for index in range(count):
            start = index * (len(ids) - length) // count
            task = TASK.format(passage=tokenizer.decode(ids[start : start + length]))
            print(json.dumps({"prompt": [{"role": "user", "content": task}]}), file=file)


class Reviser(AgentLoopBase):
    """Asks each of the follow-ups in turn. Every answer may take a quarter of the response."""

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        episode = self.server_manager
        sampling = sampling_params | {"max_tokens": self.rollout_config.response_length // 4}
        messages = list(kwargs["raw_prompt"])
        prompt = await self.ct_build_initial_tokens(messages)
        ids: list[int] = []
        mask: list[int] = []
        for follow_up in (*FOLLOW_UPS, None):
            turn = await episode.generate(episode.id, prompt + ids, sampling)
            ids += turn.token_ids
            mask += [1] * len(turn.token_ids)
            if follow_up is None:
                break
            answer = self.tokenizer.decode(turn.token_ids, skip_special_tokens=True)
            messages.append({"role": "assistant", "content": answer})
            question = {"role": "user", "content": follow_up}
            between, _ = episode.transcript.after_turn(prompt + ids, messages, [question], None)
            messages.append(question)
            ids += between
            mask += [0] * len(between)
        turns = 2 * (1 + len(FOLLOW_UPS))
        return AgentLoopOutput(
            prompt_ids=prompt, response_ids=ids, response_mask=mask, num_turns=turns
        )
