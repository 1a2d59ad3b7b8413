"""A learned reward model, which reads each chat through its own template and tokenizer."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid3d.batch.batch import Batch
from hybrid3d.batch.trajectory import NO_TOKENS, Trajectory
from hybrid3d.data.messages import join_parts
from hybrid3d.data.prompts import Prompt
from hybrid3d.data.template import ChatTemplate

if TYPE_CHECKING:
    from hybrid3d.training.engine import MegatronEngine

Chat = list[dict[str, Any]]


def prompt_check(tokenizer: Any) -> Callable[[Prompt], object]:
    """Return a function that checks a prompt against the reward model's chat template.

    It raises an InputError if the template fails on the prompt, or drops or alters a message.
    """
    template, answer = ChatTemplate(tokenizer, {}), {"role": "assistant", "content": "an answer"}
    return lambda prompt: template.render(
        f"{prompt.where}, for the reward model", join_parts([*prompt.messages, answer])
    )


class RewardModel:
    """Scores responses with a sequence-classification model."""

    def __init__(self, engine: "MegatronEngine", tokenizer: Any, max_length: int | None) -> None:
        self._engine, self._tokenizer = engine, tokenizer
        self._max_length = max_length or engine.role.model.max_positions
        self._pad_id = engine.role.model.text_config.get("pad_token_id")

    def score(self, trajectories: Sequence[Trajectory]) -> list[float]:
        """Return the model's score for each response. A collective."""
        world = self._engine.world
        chats = {
            index: self._encode(
                [*each.prompt.messages, {"role": "assistant", "content": each.text}]
            )
            for index, each in enumerate(trajectories)
            if each.owner == world.rank
        }
        shares = world.gather({index: (int(ids[0]), len(ids)) for index, ids in chats.items()})
        facts = {index: pair for share in shares for index, pair in share.items()}
        inputs = []
        for index, each in enumerate(trajectories):
            # A chat's first token stands as the prompt. The rest is followed by one more token,
            # whose output comes from the chat's last position, and is the only one computed.
            first, length = facts[index]
            prompt = each.prompt._replace(ids=np.array([first], np.int32))
            inputs.append(
                Trajectory(prompt, index, owner=each.owner, length=length, trained_length=1)
            )
            if index in chats:
                ids, mask = np.append(chats[index][1:], 0), np.arange(length) == length - 1
                inputs[-1].tokens = NO_TOKENS._replace(ids=ids, mask=mask)
        batch = Batch(inputs, world)
        return batch.sum_per_response(self._engine.forward(batch)[0]).tolist()

    def _encode(self, chat: Chat) -> np.ndarray:
        text = self._tokenizer.apply_chat_template(join_parts(chat), tokenize=False)
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        while len(ids) > 1 and ids[-1] == self._pad_id:  # transformers reads the last other token
            ids.pop()
        return np.array(ids[-self._max_length :], np.int32)
