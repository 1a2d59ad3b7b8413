"""Advantage estimators: pure functions from a step's outcomes to (advantages, returns)."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid3d import Ragged
from hybrid3d.config.schema import Algorithm
from hybrid3d.ppo.correction import importance_weights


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
    components: Mapping[str, Tensor] = {}  # [responses]: each number that the reward has returned
    # These are per token. The trainer's are there only for the estimators that may need them.
    rollout_log_probs: Tensor | None = None
    ref_log_probs: Tensor | None = None
    old_log_probs: Tensor | None = None
    entropy: Tensor | None = None
    sum_pi_squared: Tensor | None = None  # the sum of the squares of all tokens' probabilities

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


def gpg(step: Outcomes, config: Algorithm) -> tuple[Tensor, Tensor]:
    """Centre the rewards, and make up for the groups that have no gradient (arXiv:2504.02546)."""
    centred, _ = _centred(step)
    useful = step.groups.spread(step.groups.sum(centred.abs()) > 0).sum()
    advantages = step.responses.spread(centred * len(centred) / useful.clamp(min=1))
    return advantages, advantages


def gdpo(step: Outcomes, config: Algorithm) -> tuple[Tensor, Tensor]:
    """Normalise each component of the reward within its group, and add them (arXiv:2601.05242)."""
    keys, total = config.gdpo_reward_keys, torch.zeros_like(step.rewards)
    for name, weight in zip(keys, config.gdpo_reward_weights or [1.0] * len(keys), strict=True):
        rewards = step.responses.spread(step.components[name]) * step.responses.is_last()
        total += weight * grpo(step._replace(rewards=rewards), config)[0]
    advantages = whiten(total, step)
    return advantages, advantages


def optimal_token_baseline(step: Outcomes, config: Algorithm) -> tuple[Tensor, Tensor]:
    """Subtract at each position the group's mean return, weighted by each response's gradient.

    A response's weight is the sum so far of the squared norms of its logits' gradients. Where only
    one response is left, the baseline is 0.
    """
    responses, groups, old = step.responses, step.groups, step.old_log_probs
    assert not (old is None or step.sum_pi_squared is None or step.rollout_log_probs is None)
    norms = (1 - 2 * old.exp() + step.sum_pi_squared).clamp(min=0)
    if (correction := config.rollout_correction).weights_the_loss:
        norms *= importance_weights(old - step.rollout_log_probs, responses, correction).square()
    weights = Ragged(responses.lengths.flip(0)).discounted_sums(norms.flip(0), 1.0).flip(0)
    returns = responses.discounted_sums(step.rewards, 1.0)

    lengths = step.all_reduce(responses.lengths.clone())
    longest = torch.zeros_like(groups.lengths).scatter_reduce(0, groups.run, lengths, "amax")
    places = responses.spread(groups.spread(longest.cumsum(0) - longest))  # of a group's position 0
    places += torch.arange(len(places)) - responses.first()
    terms = torch.stack([weights * returns, weights, torch.ones_like(weights)])
    sums = step.all_reduce(terms.new_zeros(3, int(longest.sum())).index_add(1, places, terms))
    weighted, total, count = sums[:, places]
    return returns - torch.where(count > 1, weighted / (total + 1e-8), 0), returns


ESTIMATORS: dict[str, Estimator] = {
    estimator.__name__: estimator
    for estimator in (
        *(gae, grpo, rloo, reinforce_plus_plus, reinforce_plus_plus_baseline, remax),
        *(gpg, gdpo, optimal_token_baseline),
    )
}
ESTIMATORS |= {  # These are verl's other names for them.
    "grpo_vectorized": grpo,
    "rloo_vectorized": rloo,
    "tir_optimal_token_baseline": optimal_token_baseline,
}
