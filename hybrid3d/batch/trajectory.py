"""Defines `Trajectory`, the record of a response from generation to the loss and the dumps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from hybrid3d.data.prompts import Prompt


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
    """The arrays of a trajectory that have one item for each token after the prompt."""

    ids: np.ndarray  # ends with the stop token, if one was sampled
    mask: np.ndarray  # true for the tokens that were sampled, which alone are trained on
    log_probs: np.ndarray  # vLLM's, after the temperature and before top-k and top-p
    versions: np.ndarray  # how many steps were finished when the token was sampled


NO_TOKENS = Tokens(*(np.empty(0, kind) for kind in (np.int32, bool, np.float32, np.int32)))


class Progress(NamedTuple):
    """The fields of a trajectory that generation changes, and that every rank must learn."""

    length: int
    trained_length: int
    version: int
    last_version: int
    finish_reason: Literal["stop", "length"] | None


class Segment(NamedTuple):
    """Describes a sequence that an episode began anew, because its agent rewrote the history."""

    first_id: int
    prompt_length: int
    length: int
    trained_length: int


class EpisodeFacts(NamedTuple):
    """What every rank knows of an agent's finished episode."""

    num_turns: int
    events: Mapping[str, int]  # counts of tool calls, of their faults and of cached tokens
    seconds: Mapping[str, float] = {}
    # Those after the first. Each one's prompt and response follow in the trajectory's tokens.
    segments: Sequence[Segment] = ()
    score: dict[str, Any] | None = None  # as from a reward function, if the agent gave one
    failure: str | None = None  # why the agent gave no result
    fatal: bool = False  # whether that must end the run, whatever `agent.on_failure` says


@dataclass(frozen=True)
class Reward:
    """A response's score, and the other values that the reward function returned.

    Those values are kept apart in `details`, so no key of theirs is mistaken for a field here.
    """

    score: float  # the rule's, the reward model's and the overlong penalty together
    details: Mapping[str, Any] = field(default_factory=dict)  # the reward function's other keys
    rule_score: float | None = None  # the reward function's score alone
    timed_out: bool = False
    parts: Mapping[str, float] = field(default_factory=dict)  # if the score has several
    error: str | None = None  # why the reward function gave no score, after all its retries

    @property
    def logged(self) -> dict[str, Any]:
        """The values beside the score that validation metrics and dumps show."""
        logged = {**self.details, **self.parts}
        if self.timed_out:
            logged["timed_out"] = True
        if self.error:
            logged["reward_error"] = self.error
        return logged


UNSCORED = Reward(math.nan)


@dataclass(eq=False)
class Trajectory:
    """One prompt and one response to it, with the response's tokens, reward and advantage.

    Every rank has the fields down to `advantage`, which do not grow with the response. Only the
    `owner` rank keeps the rest.
    """

    prompt: Prompt
    group: int  # shared by the responses to one drawn prompt, which are neighbours in a batch
    sampling: SamplingParams = field(default=SamplingParams(0, 0))
    owner: int = 0
    length: int = 0  # tokens after the prompt
    trained_length: int = 0  # those among them that the mask keeps
    version: int = 0  # of the weights that sampled the first token
    last_version: int = 0  # the same for the last token
    finish_reason: Literal["stop", "length"] | None = None  # None while it is unfinished
    reward: Reward = UNSCORED
    greedy: "Trajectory | None" = None  # the greedy response to the prompt: ReMax's baseline
    sample: int = 0  # its number in its group
    episode: EpisodeFacts | None = None  # if an agent made the response, in any number of turns
    advantage: float | None = None  # the mean over its trained tokens

    tokens: Tokens = NO_TOKENS
    # The experts that generation chose, as [positions, expert layers, top k], for the prompt and
    # all but the last token. -1 stands for a choice that is not known.
    routing: np.ndarray | None = None
    text: str | None = None
    extra_fields: Mapping[str, Any] | None = None  # an agent's, for the reward function
    cached_tokens: int = 0  # of its prompt, when vLLM last started on it

    @property
    def progress(self) -> Progress:
        return Progress(*(getattr(self, name) for name in Progress._fields))

    @progress.setter
    def progress(self, progress: Progress) -> None:
        vars(self).update(progress._asdict())

    @property
    def interrupted(self) -> bool:
        """Whether generation has sampled some of the response's tokens but not finished it."""
        return self.length > 0 and not self.finish_reason

    @property
    def response_length(self) -> int:
        """Its length without the prompts of later segments."""
        return (
            self.length - sum(s.prompt_length for s in self.episode.segments)
            if self.episode
            else self.length
        )

    @property
    def num_turns(self) -> int:
        """The number of turns as verl counts them, in which a prompt and one answer make 2."""
        return self.episode.num_turns if self.episode else 2

    @property
    def failed(self) -> bool:
        return bool(self.episode and self.episode.failure)

    @property
    def scored(self) -> bool:
        """Whether its reward has been set, even if to a score that is not finite."""
        return self.reward is not UNSCORED

    @property
    def has_true_score(self) -> bool:
        """Whether its score is finite, and does not stand in for a timeout or a failure."""
        stands_in = self.failed or self.reward.timed_out or self.reward.error
        return math.isfinite(self.score) and not stands_in

    @property
    def score(self) -> float:
        return self.reward.score

    @property
    def baseline(self) -> float:
        return self.greedy.score if self.greedy else 0.0

    @property
    def trainable(self) -> bool:
        """Whether the trajectory has a finite score and a token to train on."""
        return math.isfinite(self.score + self.baseline) and self.trained_length > 0

    def extend(self, tokens: Tokens) -> None:
        """Append tokens, and update the lengths and the first and last weight versions."""
        self.tokens = Tokens(*map(np.concatenate, zip(self.tokens, tokens, strict=True)))
        self.length, self.trained_length = len(self.tokens.ids), int(self.tokens.mask.sum())
        if self.length:
            self.version, self.last_version = self.tokens.versions[[0, -1]].tolist()

    def shares_prompt_with(self, other: "Trajectory") -> bool:
        """Whether both are of one group, and no agent has given them different prompts."""
        same = self.prompt is other.prompt or np.array_equal(self.prompt.ids, other.prompt.ids)
        return self.group == other.group and same

    def drop_tokens(self) -> None:
        """Free the tokens, expert routing and text, which only the owner rank needs to keep."""
        self.tokens, self.routing, self.text = NO_TOKENS, None, None


Group = list[Trajectory]  # all that is generated for one drawn prompt; a greedy response is last
