"""DAPO's dynamic sampling filter, which drops prompts whose responses all score the same."""

from collections.abc import Sequence

from hybrid3d.batch.trajectory import Group, Trajectory
from hybrid3d.config.schema import FilterGroups
from hybrid3d.errors import StepError

MAX_UNSCORED_ROUNDS = 3
MAX_FRUITLESS_ROUNDS = 10  # It is the limit in verl's DAPO recipe, but counts only empty rounds.
CAUSES = "the reward may be constant, or the task too easy or too hard"


def is_informative(group: Sequence[Trajectory], metric: str) -> bool:
    """Tell whether a group's responses differ in the metric. A group of one always counts."""
    values = []
    for each in (each for each in group if each.has_own_score):
        reward = each.reward
        known = {"reward": reward.score, **reward.parts, **reward.details}
        known |= dict.fromkeys(["seq_reward", "seq_final_reward"], reward.score)
        known["score"] = reward.score if reward.rule_score is None else reward.rule_score
        if metric not in known:
            raise StepError(
                f"algorithm.filter_groups.metric={metric}: for {each.prompt.where} the reward "
                f"returned only {', '.join(['score', *reward.logged])}"
            )
        values.append(known[metric])
    return len(group) == 1 or any(value != values[0] for value in values)


class FilterWatch:
    """Ends a run in which the filter keeps nothing, which would else use up the data and end well.

    It counts the rounds of generation since the filter last kept a group. All ranks see the same
    scores, so all raise together.
    """

    def __init__(self, settings: FilterGroups, prompts_per_epoch: int) -> None:
        self._filter = settings
        self._prompts_per_epoch = prompts_per_epoch
        self._dropped_groups = 0
        self._fruitless_rounds = 0
        self._unscored_rounds = 0  # These are the latest of the fruitless rounds.
        self._most_rounds = 0  # that a step has needed

    def after_round(self, groups: Sequence[Group], kept: int) -> None:
        """Count a round that has scored `groups`, of which the filter keeps `kept`."""
        if kept:
            self._dropped_groups = self._fruitless_rounds = self._unscored_rounds = 0
            return
        if not groups:
            return
        self._dropped_groups += len(groups)
        self._fruitless_rounds += 1
        if any(each.has_own_score for group in groups for each in group):
            self._unscored_rounds = 0
        else:
            self._unscored_rounds += 1
        if self._unscored_rounds == MAX_UNSCORED_ROUNDS:
            raise self._error()
        tried_all = self._dropped_groups >= self._prompts_per_epoch
        has_own_limit = self._filter.max_num_gen_batches > 0
        if tried_all and self._fruitless_rounds >= MAX_FRUITLESS_ROUNDS and not has_own_limit:
            raise self._error()

    def after_step(self, rounds: int) -> None:
        self._most_rounds = max(self._most_rounds, rounds)

    def at_the_end_of_the_prompts(self, finished_steps: int) -> None:
        """Raise unless the last prompts were merely too few for another step."""
        usual = max(MAX_UNSCORED_ROUNDS, 2 * self._most_rounds)
        if self._unscored_rounds or self._fruitless_rounds > usual:
            raise self._error()
        if self._filter.enable and finished_steps == 0:
            raise StepError(
                "the prompts ran out before algorithm.filter_groups had kept data.train_batch_size "
                f"groups for one step, so nothing has been trained: {CAUSES}"
            )

    def _error(self) -> StepError:
        if self._unscored_rounds:
            return StepError(
                f"no response got a finite score in the last {self._unscored_rounds} rounds of "
                "algorithm.filter_groups"
            )
        return StepError(
            f"algorithm.filter_groups has dropped {self._dropped_groups} groups in a row, as their "
            f"responses are equal in `{self._filter.metric}`: {CAUSES}"
        )
