"""This is what a reward's worker runs: it loads the user's functions, and calls them."""

from collections.abc import Sequence
from typing import Any

from hybrid3d.imports import load_function
from hybrid3d.rewards.functions import Arguments, Conventions, Needs, PartlyScored, RewardFunction
from hybrid3d.rewards.results import IncompleteBatch
from hybrid3d.rewards.trl_form import TrlForm, is_trls
from hybrid3d.rewards.verl_form import VerlForm
from hybrid3d.workers.messages import Service


class RewardService(Service):
    """This calls a reward function, and answers with the details of each response's score."""

    def __init__(self, rewards: Sequence[RewardFunction], conventions: Conventions) -> None:
        self._forms: list[TrlForm | VerlForm] = []
        for reward in rewards:
            function = load_function(reward.path, reward.name, f"{reward.key}.path")
            if is_trls(function):
                self._forms.append(TrlForm(function, reward, conventions))
            else:
                manager = "naive" if reward.is_built_in else conventions.manager
                self._forms.append(VerlForm(function, reward, manager))

    def describe(self) -> list[Needs]:
        return [form.needs for form in self._forms]

    def call(self, payload: Arguments) -> Any:
        return self._forms[payload.function].call(payload)

    def answer(self, payload: Arguments, result: Any) -> Any:
        try:
            return self._forms[payload.function].details(payload, result)
        except IncompleteBatch as error:
            return PartlyScored(str(error), error.scored)
