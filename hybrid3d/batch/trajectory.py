"""Defines `Trajectory`, the record of what generation has made of one prompt."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from hybrid3d.batch.tree import Tree
from hybrid3d.batch.turn import NO_TOKENS, FinishReason, SamplingParams, Tokens, Turn
from hybrid3d.data.prompts import Prompt
from hybrid3d.vision.image import Images


class Status(Enum):
    """How far generation has come with a trajectory."""

    PENDING = "pending"  # No replica has any of its work.
    STARTED = "started"  # It must go on in the replica that has its tokens or runs its episode.
    COMPLETED = "completed"
    TRUNCATED = "truncated"  # A limit has ended it.

    @classmethod
    def of(cls, finish_reason: FinishReason | None, length: int) -> "Status":
        """Return the status of a response of one turn."""
        if finish_reason is None:
            return cls.STARTED if length else cls.PENDING
        return cls.TRUNCATED if finish_reason == "length" else cls.COMPLETED


FINISH_REASONS: dict[Status, FinishReason] = {Status.COMPLETED: "stop", Status.TRUNCATED: "length"}


class Progress(NamedTuple):
    """The fields of a trajectory that generation changes, and that every rank must learn."""

    length: int
    trained_length: int
    version: int
    last_version: int
    status: Status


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
    tree: Tree | None = None  # of the first sequence and the segments, if there are any


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the entries of a reward's dict that are finite numbers, as floats."""
    numeric = {name: x for name, x in values.items() if isinstance(x, int | float)}
    return {name: float(x) for name, x in numeric.items() if math.isfinite(x)}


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
    def components(self) -> dict[str, float]:
        """The finite numbers that it has beside the score."""
        return numbers({**self.details, **self.parts})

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
PROMPT_MESSAGES = "prompt_messages"  # in the `extra_fields` of an environment's episode
SINGLE_TURN_COUNT = 2  # verl counts a prompt and one answer as this many turns.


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
    status: Status = Status.PENDING
    reward: Reward = UNSCORED
    greedy: "Trajectory | None" = None  # the greedy response to the prompt: ReMax's baseline
    sample: int = 0  # its number in its group
    episode: EpisodeFacts | None = None  # if an agent made the response, in any number of turns
    advantage: float | None = None  # the mean over its trained tokens

    tokens: Tokens = NO_TOKENS
    routing: np.ndarray | None = None  # as in `Turn`
    # Those that an episode has added, placed as if its tokens followed the prompt's in one row.
    images: Images = ()
    text: str | None = None
    extra_fields: Mapping[str, Any] | None = None  # an agent's, for the reward function

    @property
    def progress(self) -> Progress:
        return Progress(*(getattr(self, name) for name in Progress._fields))

    @progress.setter
    def progress(self, progress: Progress) -> None:
        vars(self).update(progress._asdict())

    @property
    def finished(self) -> bool:
        return self.status in FINISH_REASONS

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why it has ended, in the words of vLLM and of the dumps, or None if it has not."""
        return FINISH_REASONS.get(self.status)

    @property
    def response_length(self) -> int:
        """Its length without the prompts of later segments."""
        if not self.episode:
            return self.length
        return self.length - sum(each.prompt_length for each in self.episode.segments)

    @property
    def num_turns(self) -> int:
        """The number of turns as verl counts them."""
        return self.episode.num_turns if self.episode else SINGLE_TURN_COUNT

    @property
    def prompt_messages(self) -> list[dict[str, Any]]:
        """The row's messages, with what an environment has added to them. Only its owner knows."""
        return (self.extra_fields or {}).get(PROMPT_MESSAGES, self.prompt.messages)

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

    @property
    def has_own_score(self) -> bool:
        """Whether it can be trained on, with a score that does not stand in for a failure."""
        return self.trainable and self.has_true_score

    def set_tokens(self, tokens: Tokens) -> None:
        """Take these tokens, with their lengths and their first and last weight versions."""
        self.tokens = tokens
        self.length = len(tokens.ids)
        self.trained_length = int(tokens.mask.sum())
        if self.length:
            self.version = int(tokens.versions[0])
            self.last_version = int(tokens.versions[-1])

    def as_turn(self) -> Turn:
        """Return the request that generates the rest of a response of one turn."""
        prompt = self.prompt
        return Turn(prompt.ids, self.sampling, self.tokens, self.routing, images=prompt.images)

    def take_turn(self, turn: Turn) -> None:
        """Take what the engine has made of the request from `as_turn`, finished or not."""
        self.set_tokens(turn.tokens)
        self.routing = turn.routing
        self.status = Status.of(turn.finish_reason, turn.length)

    def drop_tokens(self) -> None:
        """Free the tokens, expert routing, images and text, which only the owner rank needs."""
        self.tokens = NO_TOKENS
        self.routing = None
        self.images = ()
        self.text = None


Group = list[Trajectory]  # all that is generated for one drawn prompt; a greedy response is last
