"""Advantage estimators: pure functions from a step's outcomes to (advantages, returns)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid3d.batch.ragged import Ragged
from hybrid3d.config.schema import Algorithm


class Outcomes(NamedTuple):
    """An advantage estimator's input: a step's rewards and values, in float64 on the CPU.

    It covers trained tokens only. A custom estimator gets the whole step. The built-in ones get one
    rank's tokens, in which the other ranks' responses have length 0, and add up over the ranks with
    `all_reduce`.
    """

    rewards: Tensor  # [tokens]: the score on each response's last, less any KL penalty
    responses: Ragged  # tokens per response
    groups: Ragged  # responses per prompt
    values: Tensor | None = None  # [tokens], if there is a critic
    baselines: Tensor | None = None  # [responses]: the greedy response's score, for remax
    all_reduce: Callable[[Tensor], Tensor] = lambda per_response: per_response

    def totals(self, per_token: Tensor) -> Tensor:
        """Add up a per-token value for each response of the whole step."""
        return self.all_reduce(self.responses.sum(per_token))


Estimator = Callable[[Outcomes, Algorithm], tuple[Tensor, Tensor]]


def whiten(x: Tensor, step: Outcomes) -> Tensor:
    """Shift and scale a per-token value to a mean of 0 and a variance of 1 over the whole step."""
    count = step.totals(torch.ones_like(x)).sum()
    centred = x - step.totals(x).sum() / count
    variance = step.totals(centred**2).sum() / (count - 1).clamp(min=1)
    return centred / (variance + 1e-8).sqrt()


def _centred(step: Outcomes) -> tuple[Tensor, Tensor]:
    """Return each response's total reward less its group's mean, and the size of its group.

    The mean of a group of one counts as 0.
    """
    totals, groups = step.totals(step.rewards), step.groups
    shifted = totals - totals[groups.first()]  # so that a constant group gives exactly 0
    sizes = groups.spread(groups.lengths)
    return torch.where(sizes > 1, shifted - groups.spread(groups.mean(shifted)), totals), sizes


def gae(step: Outcomes, config: Algorithm) -> tuple[Tensor, Tensor]:
    assert step.values is not None
    following = torch.where(step.responses.is_last(), 0, step.values.roll(-1))
    deltas = step.rewards + config.gamma * following - step.values
    advantages = step.responses.discounted_sums(deltas, config.gamma * config.lam)
    return whiten(advantages, step), advantages + step.values


def grpo(step: Outcomes, config: Algorithm) -> tuple[Tensor, Tensor]:
    centred, sizes = _centred(step)
    if config.norm_adv_by_std_in_grpo:
        variance = step.groups.spread(step.groups.sum(centred**2)) / (sizes - 1).clamp(min=1)
        centred = centred / (torch.where(sizes > 1, variance.sqrt(), 1) + 1e-6)
    advantages = step.responses.spread(centred)
    return advantages, advantages


def rloo(step: Outcomes, config: Algorithm) -> tuple[Tensor, Tensor]:
    centred, sizes = _centred(step)
    advantages = step.responses.spread(centred * sizes / (sizes - 1).clamp(min=1))
    return advantages, advantages


def reinforce_plus_plus(step: Outcomes, config: Algorithm) -> tuple[Tensor, Tensor]:
    returns = step.responses.discounted_sums(step.rewards, config.gamma)
    return whiten(returns, step), returns


def reinforce_plus_plus_baseline(step: Outcomes, config: Algorithm) -> tuple[Tensor, Tensor]:
    advantages = whiten(step.responses.spread(_centred(step)[0]), step)
    return advantages, advantages


def remax(step: Outcomes, config: Algorithm) -> tuple[Tensor, Tensor]:
    assert step.baselines is not None
    returns = step.responses.discounted_sums(step.rewards, 1.0)
    return returns - step.responses.spread(step.baselines), returns


ESTIMATORS: dict[str, Estimator] = {
    estimator.__name__: estimator
    for estimator in (gae, grpo, rloo, reinforce_plus_plus, reinforce_plus_plus_baseline, remax)
}
