"""Defines `Turn`, the only request to the generation engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from hybrid3d.vision.image import Images

FinishReason = Literal["stop", "length"]


class SamplingParams(NamedTuple):
    """How one response is sampled."""

    max_tokens: int
    seed: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = -1
    stop: tuple[str, ...] = ()  # The token that completes one of these is the last.
    stop_token_ids: tuple[int, ...] = ()  # besides the model's own


class Tokens(NamedTuple):
    """The arrays that have one item for each token after a prompt."""

    ids: np.ndarray  # ends with the stop token, if one was sampled
    mask: np.ndarray  # true for the tokens that were sampled, which alone are trained on
    log_probs: np.ndarray  # vLLM's, after the temperature and before top-k and top-p
    versions: np.ndarray  # how many steps were finished when the token was sampled

    @classmethod
    def joined(cls, parts: Sequence["Tokens"]) -> "Tokens":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def between(self, start: int, end: int) -> "Tokens":
        return Tokens(*(array[start:end] for array in self))


NO_TOKENS = Tokens(*(np.empty(0, kind) for kind in (np.int32, bool, np.float32, np.int32)))


@dataclass(eq=False)
class Turn:
    """One request to the engine, and what it has sampled so far.

    A turn that is aborted keeps its tokens, and goes on after them when it is submitted again.
    """

    prompt_ids: np.ndarray
    sampling: SamplingParams
    tokens: Tokens = NO_TOKENS
    # The experts that generation chose, as [positions, expert layers, top k], for the prompt and
    # all but the last token. -1 stands for a choice that is not known.
    routing: np.ndarray | None = None
    finish_reason: FinishReason | None = None  # None while it is unfinished
    cached_tokens: int = 0  # of its prompt, when vLLM last started on it
    images: Images = ()  # in its prompt

    @property
    def length(self) -> int:
        return len(self.tokens.ids)

    @property
    def all_ids(self) -> np.ndarray:
        """The ids of the prompt, and then those that have been sampled."""
        return np.concatenate([self.prompt_ids, self.tokens.ids])

    def extend(self, tokens: Tokens) -> None:
        self.tokens = Tokens.joined([self.tokens, tokens])
