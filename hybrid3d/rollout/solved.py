"""Tells the data's order which prompts have been solved, for `data.skip_solved`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.config import Config

log = logging.getLogger(__name__)


class SolvedWatch:
    """Judges the groups that have been trained on or filtered out. All ranks see the same."""

    def __init__(self, config: Config, note: Callable[[Mapping[int, bool]], None]) -> None:
        self._is_on = config.data.skip_solved > 0
        # A sum of several rewards, or a model's score, does not say whether an answer is right.
        self._score_tells = config.needs_rule_reward and len(config.reward.functions) < 2
        self._note = note
        self._has_judged = False

    def after_scoring(self, trajectories: Sequence[Trajectory]) -> None:
        """Note for each group of a training prompt whether all its responses were right."""
        if not self._is_on:
            return
        solved = {}
        for _, members in groupby(trajectories, lambda each: each.group):
            group = list(members)
            if (place := group[0].prompt.place) is not None:
                solved[place] = self._is_solved(group)
        self._note(solved)
        if not self._has_judged and (scored := [t for t in trajectories if t.has_true_score]):
            self._has_judged = True
            if all(self._accuracy(each) is None for each in scored):
                log.warning(
                    "data.skip_solved has no effect while the reward has no `acc`: return that "
                    "key, or list the function that checks answers as reward.functions.acc"
                )

    def _is_solved(self, group: Sequence[Trajectory]) -> bool:
        """On a scale that goes beyond 1, unequal values still have something to teach."""
        first, *others = map(self._accuracy, group)
        return first is not None and first >= 1 and all(other == first for other in others)

    def _accuracy(self, response: Trajectory) -> float | None:
        if not response.has_true_score:
            return None
        reward = response.reward
        value = reward.details.get("acc", reward.rule_score if self._score_tells else None)
        return value if isinstance(value, int | float) else None
