"""Turns a response's tokens into what a reward reads."""

from collections.abc import Sequence

import numpy as np

from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import REASONING, Message, calls_of, texts
from hybrid3d.chat.tokenizer import batch_decoder

RESPONSE_MESSAGES = "response_messages"  # in a reward's `extra_info`


def what_the_model_wrote(messages: Sequence[Message]) -> str:
    """Return the text of an episode without its environment's, which a built-in scorer reads."""
    parts = []
    for message in messages:
        if message["role"] == "assistant":
            parts += [message.get(REASONING), *texts(message)]
            parts += [str(call["function"]["arguments"]) for call in calls_of(message)]
    return "\n".join(filter(None, parts))


class ResponseReader:
    """Gives each response of one turn its text, and its message with the reasoning apart."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._decode = batch_decoder(chat.tokenizer)
        added = chat.tokenizer.added_tokens_decoder.items()
        self._special = np.zeros(len(chat.tokenizer) + 1, bool)  # The last is for ids beyond.
        self._special[[index for index, token in added if token.special]] = True

    def read(self, trajectories: Sequence[Trajectory]) -> None:
        plain = [each for each in trajectories if not each.episode]  # An episode has both.
        contexts: dict[int, str] = {}  # A group's responses share theirs.
        for each, text in zip(plain, self._decode([t.tokens.ids for t in plain]), strict=True):
            each.text = text
            if self._has_markers(each.tokens.ids):
                text = self._chat.text(each.tokens.ids.tolist())
            if id(each.prompt) not in contexts:
                contexts[id(each.prompt)] = self._chat.end_of(each.prompt.ids)
            parsed = self._chat.read(text, contexts[id(each.prompt)])
            each.extra_fields = {RESPONSE_MESSAGES: [parsed.message]}

    def _has_markers(self, ids: np.ndarray) -> bool:
        """Tell whether the text without special tokens differs from that of the turn."""
        special = self._special.take(ids, mode="clip")
        stopped = len(ids) > 0 and int(ids[-1]) in self._chat.stop_ids
        return bool(special[:-1].any() or special[-1:].any() != stopped)
