"""Calls a reward function as verl's reward managers do."""

from collections.abc import Callable, Mapping
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.imports import binding_problem
from hybrid3d.rewards.functions import ON_REQUEST, Arguments, Needs, RewardFunction, Unit
from hybrid3d.rewards.pictures import Pictures
from hybrid3d.rewards.results import Details, to_batch_details, to_details
from hybrid3d.rewards.signatures import parameters_of

KEYWORDS = ["data_source", "solution_str", "ground_truth", "extra_info"]


class VerlForm:
    """This calls a function with one response, or under the batch manager with lists."""

    def __init__(self, function: Callable[..., Any], reward: RewardFunction, manager: str) -> None:
        self._function = function
        self._reward = reward
        self._manager = manager
        self._parameters = parameters_of(function)
        plural = "s" if manager == "batch" else ""
        # These two map a parameter's name to the field of `Response` that it gets.
        self._usual = {name + plural: name for name in KEYWORDS}
        self._requested = {
            name: field
            for field in ON_REQUEST
            for name in (field, field + plural)
            if name in self._parameters.names and name not in reward.reward_kwargs
        }
        self._by_position = self._choose_call()
        unit = Unit.BATCH if manager == "batch" else Unit.RESPONSE
        self.needs = Needs(unit, frozenset(self._requested.values()))

    def call(self, arguments: Arguments) -> Any:
        values = {}
        pictures = Pictures()
        for name, field in (self._usual | self._requested).items():
            column = [pictures.field(response, field) for response in arguments.responses]
            values[name] = column if self._manager == "batch" else column[0]
        values |= self._reward.reward_kwargs
        positional = [values.pop(name) for name in self._usual] if self._by_position else []
        return self._function(*positional, **values)

    def details(self, arguments: Arguments, result: Any) -> list[Details]:
        number_is_acc = self._reward.label is None
        if self._manager == "batch":
            return to_batch_details(result, len(arguments.responses), number_is_acc)
        return [to_details(result, self._manager == "prime", number_is_acc)]

    def _choose_call(self) -> bool:
        """Return whether the usual four go by position, or raise if no call would fit."""
        given = self._requested | dict(self._reward.reward_kwargs)
        others = {name: None for name in given if name not in self._usual}
        if self._manager == "prime" and self._fits_positions(others):
            return True
        names = [*self._usual, *others]
        if self._may_leave_out(names):
            self._usual = {k: v for k, v in self._usual.items() if k in self._parameters.names}
        if problem := binding_problem(self._function, **self._usual | others):
            how = "by position or with" if self._manager == "prime" else "with"
            raise InputError(
                f"{self._reward.key}.name: {self._reward.name}: {problem}; it is called {how} the "
                f"keywords {', '.join(names)}, and may also name {', '.join(ON_REQUEST)}"
            )
        return False

    def _fits_positions(self, others: Mapping[str, None]) -> bool:
        if binding_problem(self._function, *self._usual, **others):
            return False
        if binding_problem(self._function, **self._usual, **others):
            return True
        # Calling by position would mix up a function that names the four in another order.
        places = enumerate(self._parameters.names)
        return all(name not in KEYWORDS or KEYWORDS.index(name) == i for i, name in places)

    def _may_leave_out(self, offered: list[str]) -> bool:
        """Tell whether the function has left out some of the usual four on purpose.

        Otherwise it may have misspelt one of them as a parameter with a default.
        """
        names = self._parameters.names
        if self._parameters.takes_any or not names:
            return False
        return bool(self._requested) or set(names) <= set(offered)
