"""Describes a reward function, what it asks for, and what a rank sends to it."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from hybrid3d.rewards.results import Details

# A function gets these only by naming them.
ON_REQUEST = "prompt", "row", "finish_reason", "images"


class RewardFunction(NamedTuple):
    """This says which function to load, and how its score counts."""

    path: str
    name: str
    reward_kwargs: Mapping[str, Any] = {}
    label: str | None = None  # its name under `reward.functions`, if it is listed there
    weight: float = 1.0
    is_built_in: bool = False

    @property
    def key(self) -> str:
        """The section of the config that names it."""
        return f"reward.functions.{self.label}" if self.label else "custom_reward_function"

    @property
    def title(self) -> str:
        return f"the reward function {self.label}" if self.label else "the reward function"


class Conventions(NamedTuple):
    """These are the settings that decide how the job's functions are called."""

    manager: str
    prompt_key: str
    max_steps: int | None


class Unit(Enum):
    """The responses that one call of a function gets."""

    RESPONSE = "response"
    GROUP = "group"
    BATCH = "batch"


class Needs(NamedTuple):
    """What a loaded function's signature asks for."""

    unit: Unit
    fields: frozenset[str]  # the optional ones of `Response`
    columns: tuple[str, ...] = ()  # of the row, without which it cannot be called


class Response(NamedTuple):
    """All that a function may learn of a response. Fields that it does not need stay None."""

    data_source: str
    solution_str: str | None
    ground_truth: Any
    extra_info: dict[str, Any]
    prompt: Any = None
    row: Any = None
    finish_reason: str | None = None
    ids: Any = None
    is_episode: bool = False
    step: int = 0  # the number of steps that were finished when it ended
    images: Any = None  # a list of handles


class Arguments:
    """This is the payload of one call."""

    def __init__(self, function: int, responses: Sequence[Response]) -> None:
        self.function = function  # its index among the job's
        self.responses = responses
        self.logged: list[dict[str, Any]] = [{} for _ in responses]  # by the call, in its worker


class PartlyScored(NamedTuple):
    """A batch function has returned no number for some responses, which are None in `scored`."""

    cause: str
    scored: list[Details | None]
