"""DAPO's dynamic sampling filter, which drops prompts whose responses all score the same."""

from collections.abc import Sequence

from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.errors import StepError


def is_informative(group: Sequence[Trajectory], metric: str) -> bool:
    """Tell whether a group's responses differ in the metric. A group of one always counts."""
    values = []
    for each in (each for each in group if each.trainable and each.has_true_score):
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
