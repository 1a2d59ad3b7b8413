"""Running an advantage estimator on a batch whose tokens are spread over the ranks."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from hybrid3d import GeneratedBatch, PerToken, StepError
from hybrid3d.config.schema import Algorithm
from hybrid3d.errors import describe_exception
from hybrid3d.ppo.advantages import ESTIMATORS, Estimator, Outcomes, gdpo, optimal_token_baseline
from hybrid3d.ppo.kl import kl_estimate

COLUMNS = [
    "values",
    "rollout_log_probs",
    "ref_log_probs",
    "old_log_probs",
    "entropy",
    "sum_pi_squared",
]


def _checked(
    components: Mapping[str, Tensor], batch: GeneratedBatch, keys: list[str]
) -> dict[str, Tensor]:
    """Return GDPO's components, with 0 where a timeout or a failure has been scored 0."""
    stand_ins = torch.tensor([not each.has_true_score for each in batch.trajectories])
    missing = torch.full_like(batch.scores, math.nan)
    found = {name: components.get(name, missing).masked_fill(stand_ins, 0) for name in keys}
    for name, values in found.items():
        for index in (~values.isfinite()).nonzero().flatten().tolist():
            raise StepError(
                f"algorithm.gdpo_reward_keys: for {batch.trajectories[index].prompt.where} the "
                f"reward has no finite {name!r}; its keys are {', '.join(components)}"
            )
    return found


def add_rewards(batch: GeneratedBatch, config: Algorithm, kl_coefficient: float) -> float | None:
    """Set `batch.tokens.rewards`: each score on its response's last token, less any KL penalty.

    Returns the KL averaged over each response's tokens and then over the responses, or None if
    there is no penalty. A collective.
    """
    tokens = batch.tokens
    responses = batch.responses
    tokens.rewards = torch.where(responses.is_last(), responses.spread(batch.scores), 0)
    if not config.use_kl_in_reward:
        return None
    kl = kl_estimate(tokens.old_log_probs, tokens.ref_log_probs, config.kl_penalty)
    tokens.rewards -= kl_coefficient * kl
    return (batch.sum_per_response(kl) / batch.lengths).mean().item()


def add_advantages(batch: GeneratedBatch, estimator: Estimator, config: Algorithm) -> None:
    """Compute per-token `advantages` and `returns` and add them to the batch. A collective."""
    tokens = batch.tokens
    is_custom = estimator not in ESTIMATORS.values()
    wanted = COLUMNS if is_custom or estimator is optimal_token_baseline else ["values"]
    columns = {name: getattr(tokens, name).double() for name in wanted if hasattr(tokens, name)}
    own = Outcomes(
        tokens.rewards,
        batch.responses,
        batch.groups,
        baselines=torch.tensor([each.baseline for each in batch.trajectories], dtype=torch.float64),
        all_reduce=batch.sum_over_ranks,
        components=batch.components if is_custom or estimator is gdpo else {},
        **columns,
    )
    if estimator is gdpo:
        own = own._replace(components=_checked(own.components, batch, config.gdpo_reward_keys))
    if is_custom:
        advantages, returns = _on_the_whole_step(batch, own, estimator, config)
    else:
        advantages, returns = estimator(own, config)
    tokens.advantages = advantages.float()
    tokens.returns = returns.float()
    means = batch.sum_per_response(tokens.advantages) / batch.lengths
    for trajectory, mean in zip(batch.trajectories, means.tolist(), strict=True):
        trajectory.advantage = mean


def _on_the_whole_step(
    batch: GeneratedBatch, own: Outcomes, estimator: Estimator, config: Algorithm
) -> tuple[Tensor, Tensor]:
    """Run a custom advantage estimator on rank 0, with the tokens of all ranks.

    Returns the advantages and returns of this rank's tokens.
    """

    def estimate(whole: PerToken) -> dict[str, Tensor]:
        step = own._replace(all_reduce=lambda x: x, **vars(whole))
        try:
            found = estimator(step, config)
            if [x.shape for x in found] != [whole.rewards.shape] * 2:
                raise ValueError("it must return advantages and returns, with one item per token")
        except Exception as error:
            raise StepError(
                f"algorithm.adv_estimator failed: {describe_exception(error)}"
            ) from error
        advantages, returns = found
        return {"advantages": advantages.float(), "returns": returns.float()}

    names = [name for name in ("rewards", *COLUMNS) if getattr(own, name) is not None]
    columns = {name: getattr(own, name) for name in names}
    found = batch.on_rank0(estimate, **columns)
    return found.advantages, found.returns
