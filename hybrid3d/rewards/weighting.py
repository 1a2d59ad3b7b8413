"""Adds up the scores of the functions under `reward.functions`, and keeps each one apart."""

import math
from collections.abc import Sequence

from hybrid3d.batch.trajectory import Reward
from hybrid3d.rewards.functions import Needs, RewardFunction, Unit
from hybrid3d.rewards.results import Details

SHARED_KEYS = "acc", "pred"  # Validation reads these, so the first function's keep their names.


def reward_of(details: Details) -> Reward:
    others = {key: value for key, value in details.items() if key != "score"}
    return Reward(details["score"], others, details["score"])


def weighted_sum(
    functions: Sequence[RewardFunction], needs: Sequence[Needs], rewards: Sequence[Reward]
) -> Reward:
    """Return a response's reward from that of each function. If one has failed, all have."""
    if functions[0].label is None:
        return rewards[0]
    if failed := [each for each in rewards if each.timed_out or each.error]:
        return next((each for each in failed if math.isnan(each.score)), failed[0])
    terms = []
    for function, need, reward in zip(functions, needs, rewards, strict=True):
        does_not_apply = need.unit is Unit.GROUP and math.isnan(reward.score)  # as in TRL
        if function.weight and not does_not_apply:
            terms.append(function.weight * reward.score)
    score = sum(terms) if terms else math.nan
    return Reward(score, _details(functions, rewards), score)


def _details(functions: Sequence[RewardFunction], rewards: Sequence[Reward]) -> Details:
    details: Details = {}
    for function, reward in zip(functions, rewards, strict=True):
        label = str(function.label)
        if label in reward.details and label in SHARED_KEYS:
            details[label] = reward.details[label]
            details[f"{label}/score"] = reward.score
        else:
            details[label] = reward.score
        for key, value in reward.details.items():
            if key in SHARED_KEYS:
                details.setdefault(key, value)
            if key != label:
                details[f"{label}/{key}"] = value
    return details
