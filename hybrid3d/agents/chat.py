"""Turns chat messages into token ids, without ever tokenizing a sampled turn again."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from typing import Any

from hybrid3d.data.messages import Message, join_parts
from hybrid3d.data.template import ChatTemplate

# These stand for an answer, and for a place where no token may span. Templates leave them alone.
ANSWER, BREAK = "Qz7answer4Xk", "Qz7break4Xk"

Tools = Sequence[dict[str, Any]] | None


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the first character of any of the tokens."""
    options = (re.escape(token) for token in tokens if len(token) > 1 and token.strip())
    return re.compile(f"(?={'|'.join(options) or '(?!)'}).", re.DOTALL)


class Chat:
    """Applies the model's chat template to a conversation's start, or to what follows a turn.

    What the environment wrote stays text. Its special tokens are spelt out, as are a tool's other
    added tokens, such as `</tool_response>`.
    """

    def __init__(self, tokenizer: Any, options: dict[str, Any], stop_ids: Collection[int]) -> None:
        self.tokenizer, self.stop_ids = tokenizer, stop_ids
        self._template = ChatTemplate(tokenizer, {"add_generation_prompt": True, **options})
        added = tokenizer.added_tokens_decoder.values()
        self._forgeable = {
            "tool": _starts_of(token.content for token in added),
            **dict.fromkeys(["user", "system"], _starts_of(t.content for t in added if t.special)),
        }

    def start(
        self, messages: list[Message], tools: Tools = None, own: list[Message] | None = None
    ) -> list[int]:
        """Return the ids of a conversation, up to where the model's next turn begins.

        Special tokens count only in the texts of a row's `own` messages, which by default are those
        before the first answer.
        """
        if own is None:
            own = list(takewhile(lambda message: message["role"] != "assistant", messages))
        return self._encode(self._render(messages, tools, own))

    def after_turn(self, last_id: int, messages: list[Message], tools: Tools = None) -> list[int]:
        """Return the ids between a turn that ended in `last_id` and the next, with `messages`.

        They are what the template puts after an answer. If the model has ended its turn with a stop
        token, that takes the place of the template's.
        """
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": ANSWER}]
        ids = self._encode(self._render(before + messages, tools, []).partition(ANSWER)[2])
        stops = [place for place, token in enumerate(ids) if token in self.stop_ids]
        if last_id in self.stop_ids and stops and not self.text(ids[: stops[0]]).strip():
            return ids[stops[0] + 1 :]
        return ids

    def text(self, ids: Sequence[int]) -> str:
        """Return a turn's text, without its stop token. Markers of tool calls stay in it."""
        known = len(self.tokenizer)
        ids = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self.tokenizer.decode([token for token in ids if token < known])

    def _render(self, messages: list[Message], tools: Tools, own: list[Message]) -> str:
        escaped, trusted = [], {message.get("content") for message in join_parts(own)}
        for message in join_parts(messages):
            role, content = message["role"], message.get("content")
            if content and role in self._forgeable and (role == "tool" or content not in trusted):
                message = message | {
                    "content": self._forgeable[role].sub(rf"\g<0>{BREAK}", content)
                }
            escaped.append(message)
        return self._template.render("an agent's messages", escaped, tools)

    def _encode(self, text: str) -> list[int]:
        parts = self.tokenizer(text.split(BREAK), add_special_tokens=False, verbose=False)
        return [token for ids in parts["input_ids"] for token in ids]
