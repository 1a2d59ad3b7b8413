"""A learned reward model, which reads each chat through its own template and tokenizer."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid3d.data.messages import join_parts
from hybrid3d.data.prompts import Prompt
from hybrid3d.data.template import ChatTemplate
from hybrid3d.models.episode import Episode
from hybrid3d.models.hf_config import read_json

if TYPE_CHECKING:
    from hybrid3d.training.engine import MegatronEngine

Chat = list[dict[str, Any]]


def prompt_check(tokenizer: Any) -> Callable[[Prompt], object]:
    """Return a function that refuses a prompt which the reward model would not read in full."""
    template, answer = ChatTemplate(tokenizer, {}), {"role": "assistant", "content": "an answer"}
    return lambda prompt: template.render(
        f"{prompt.where}, for the reward model", join_parts([*prompt.messages, answer])
    )


class RewardModel:
    def __init__(self, engine: "MegatronEngine", tokenizer: Any, max_length: int | None) -> None:
        self._engine, self._tokenizer = engine, tokenizer
        self._max_length = max_length or engine.role.model.max_positions
        self._pad_id = read_json(engine.role.folder / "config.json").get("pad_token_id")

    def score(self, chats: Sequence[Chat]) -> list[float]:
        """A collective, with the same chats on all ranks, which share the tokenizing."""
        world = self._engine.world
        shares = world.gather([self._encode(chat) for chat in chats[world.rank :: world.size]])
        # With the chat as a prompt, the output for one more token comes from its last position.
        after = np.zeros(1, np.int32), np.ones(1, bool)
        episodes = [
            Episode(index, shares[index % world.size][index // world.size], *after)
            for index in range(len(chats))
        ]
        return self._engine.forward(episodes)[0].tolist()

    def _encode(self, chat: Chat) -> np.ndarray:
        text = self._tokenizer.apply_chat_template(join_parts(chat), tokenize=False)
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        while len(ids) > 1 and ids[-1] == self._pad_id:  # transformers reads the last other token
            ids.pop()
        return np.array(ids[-self._max_length :], np.int32)
