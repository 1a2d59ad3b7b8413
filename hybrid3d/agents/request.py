"""What an agent asks of the model and what it is answered, in the terms of no API."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from hybrid3d.batch.turn import Turn
from hybrid3d.chat.messages import Message

Sampling = dict[str, Any]  # the parameters of `Episode.sample`


@dataclass(frozen=True)
class ChatRequest:
    """Asks for the assistant's turn after messages, which are in `ChatFormat`'s standard form."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    sampling: Sampling
    may_call: bool = True
    may_call_several: bool = True
    follows: "Answer | None" = None  # the answer that the messages go on from, if it is known


@dataclass(frozen=True)
class TextRequest:
    """Asks for what follows a text, to which no chat template is applied."""

    text: str
    sampling: Sampling
    add_special_tokens: bool = True


@dataclass(frozen=True)
class TokenRequest:
    """Asks for what follows some token ids."""

    ids: list[int]
    sampling: Sampling


Request = ChatRequest | TextRequest | TokenRequest


class Fingerprint(NamedTuple):
    """Stands for messages or a text, which would take much memory if each turn kept its own."""

    length: int
    digest: bytes


@dataclass(frozen=True, eq=False)
class Answer:
    """A turn that was sampled for a request."""

    id: str
    fingerprint: Fingerprint | None  # what a request that goes on from it begins with
    turn: Turn
    text: str  # without a stop token, and up to a stop string
    stop_string: str | None  # the one that ended the turn
    message: Message  # the turn's reasoning, content and calls, if the request is a chat
    events: dict[str, int]  # what it adds to the metrics under agent/

    @property
    def cached_tokens(self) -> int:
        """Those of the prompt. A turn that was interrupted has also found its own in the cache."""
        return min(self.turn.cached_tokens, len(self.turn.prompt_ids))
