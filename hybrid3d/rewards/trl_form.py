"""Calls a reward function as TRL's GRPO trainer does, with the responses to one prompt."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.rewards.functions import (
    ON_REQUEST,
    Arguments,
    Conventions,
    Needs,
    Response,
    RewardFunction,
    Unit,
)
from hybrid3d.rewards.pictures import Pictures
from hybrid3d.rewards.results import Details, to_batch_details, to_details
from hybrid3d.rewards.signatures import parameters_of
from hybrid3d.vision.nested import as_plain_data

LISTS = "prompts", "completions", "completion_ids"
SUPPLIED = *LISTS, *ON_REQUEST, "trainer_state", "log_extra", "log_metric"


def is_trls(function: Callable[..., Any]) -> bool:
    """Tell whether a function has the parameters of TRL's, and not those of verl's."""
    names = parameters_of(function).names
    if "completions" in names or "completion_ids" in names:
        return True
    return "prompts" in names and "solution_strs" not in names and "solution_str" not in names


class TrlForm:
    """This gives a function lists, with an item for each response, and each column as a keyword."""

    def __init__(
        self, function: Callable[..., Any], reward: RewardFunction, conventions: Conventions
    ) -> None:
        self._function = function
        self._reward = reward
        self._prompt_key = conventions.prompt_key
        self._max_steps = conventions.max_steps
        self._parameters = parameters_of(function)
        unknown = reward.reward_kwargs.keys() - self._parameters.names
        if unknown and not self._parameters.takes_any:
            raise InputError(f"{reward.key}.reward_kwargs: {reward.name} takes no {min(unknown)!r}")
        known = *SUPPLIED, *reward.reward_kwargs
        columns = tuple(name for name in self._parameters.required if name not in known)
        fields = frozenset([*ON_REQUEST, "ids"])
        if "images" not in self._parameters.names:
            fields -= {"images"}
        self.needs = Needs(Unit.GROUP, fields, columns)

    def call(self, arguments: Arguments) -> Any:
        responses = arguments.responses
        names = self._parameters.names
        pictures = Pictures()
        values: dict[str, Any] = {
            field: [pictures.field(each, field) for each in responses]
            for field in ON_REQUEST
            if field in names
        }
        supplied = {"prompt", "completion"} | (values.keys() & {"images"})
        # A column that only other files have is None, as it is in concatenated data sets.
        for column in dict.fromkeys([*responses[0].row, *self.needs.columns]):
            is_wanted = column in names or self._parameters.takes_any
            if is_wanted and column not in supplied:
                values[column] = [pictures.within(each.row.get(column)) for each in responses]
        values |= {
            "prompts": [self._prompt(each) for each in responses],
            "completions": [self._completion(each) for each in responses],
            "completion_ids": [each.ids.tolist() for each in responses],
            "trainer_state": SimpleNamespace(
                global_step=responses[0].step, max_steps=self._max_steps
            ),
            "log_extra": partial(_log_extra, arguments),
            "log_metric": partial(_log_metric, arguments),
        }
        if not self._parameters.takes_any:
            values = {name: value for name, value in values.items() if name in names}
        return self._function(**values | dict(self._reward.reward_kwargs))

    def details(self, arguments: Arguments, result: Any) -> list[Details]:
        if isinstance(result, Iterable) and not isinstance(result, Mapping | set | str | bytes):
            result = [math.nan if score is None else score for score in result]  # not applicable
        scored = to_batch_details(result, len(arguments.responses), self._reward.label is None)
        logged = (to_details(each | {"score": 0}) for each in arguments.logged)
        return [extra | details for extra, details in zip(logged, scored, strict=True)]

    def _is_plain_text(self, response: Response) -> bool:
        return isinstance(response.row.get(self._prompt_key), str)

    def _prompt(self, response: Response) -> Any:
        if self._is_plain_text(response):
            return response.row[self._prompt_key]
        return deepcopy(as_plain_data(response.prompt))  # A function may append to it.

    def _completion(self, response: Response) -> Any:
        if self._is_plain_text(response):
            return response.solution_str
        if response.is_episode:
            return as_plain_data(response.extra_info["response_messages"])
        return [{"role": "assistant", "content": response.solution_str}]


def _log_extra(arguments: Arguments, column: str, values: Iterable[Any]) -> None:
    for logged, value in zip(arguments.logged, values, strict=False):
        logged[column] = value


def _log_metric(arguments: Arguments, name: str, value: float) -> None:
    for logged in arguments.logged:
        logged[name] = value
