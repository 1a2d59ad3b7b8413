"""This is what a reward's worker runs: it loads the user's function, and calls it."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from hybrid3d.errors import InputError
from hybrid3d.imports import binding_problem, load_function
from hybrid3d.rewards.results import Details, IncompleteBatch, to_batch_details, to_details
from hybrid3d.workers.messages import Service

KEYWORDS = ["data_source", "solution_str", "ground_truth", "extra_info"]


class RewardFunction(NamedTuple):
    """This says which function to load, and how to call it."""

    path: str
    name: str
    manager: str
    reward_kwargs: dict[str, Any]


class Arguments(NamedTuple):
    values: tuple[Any, ...]  # in the order of KEYWORDS
    responses: int


class PartlyScored(NamedTuple):
    """A batch function has returned no number for some responses, which are None in `scored`."""

    cause: str
    scored: list[Details | None]


class RewardService(Service):
    """This calls the reward function, and answers with the details of its scores."""

    def __init__(self, reward: RewardFunction) -> None:
        self._function = _load(reward)
        self._manager = reward.manager

    def call(self, payload: Arguments) -> Any:
        return self._function(payload.values)

    def answer(self, payload: Arguments, result: Any) -> Any:
        if self._manager != "batch":
            return to_details(result, first_item=self._manager == "prime")
        try:
            return to_batch_details(result, payload.responses)
        except IncompleteBatch as error:
            return PartlyScored(str(error), error.scored)


def _names_another_order(function: Callable[..., Any]) -> bool:
    """Return whether the function has a parameter from KEYWORDS at a different position.

    Calling such a function with positional arguments would mix up its inputs.
    """
    with suppress(ValueError):
        names = inspect.signature(function).parameters
        return any(name in KEYWORDS and KEYWORDS.index(name) != i for i, name in enumerate(names))
    return False


def _load(reward: RewardFunction) -> Callable[[tuple[Any, ...]], Any]:
    """Import the reward function, and return a function that calls it with a request's values."""
    function = load_function(reward.path, reward.name, "custom_reward_function.path")
    keywords = [f"{keyword}s" for keyword in KEYWORDS] if reward.manager == "batch" else KEYWORDS

    def by_keyword(values: tuple[Any, ...]) -> Any:
        return function(**dict(zip(keywords, values, strict=True)) | reward.reward_kwargs)

    def by_position(values: tuple[Any, ...]) -> Any:
        return function(*map(reward.reward_kwargs.get, keywords, values), **others)

    others = {key: value for key, value in reward.reward_kwargs.items() if key not in keywords}
    names = [*keywords, *others]
    problem = binding_problem(function, **dict.fromkeys(names))
    takes_positions = reward.manager == "prime" and not binding_problem(
        function, *keywords, **others
    )
    if takes_positions and (problem or not _names_another_order(function)):
        return by_position
    if problem:
        how = "by position or with" if reward.manager == "prime" else "with"
        raise InputError(
            f"custom_reward_function.name: {reward.name}: {problem}; "
            f"it is called {how} the keywords {', '.join(names)}"
        )
    return by_keyword
