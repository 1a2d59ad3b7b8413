"""Running an advantage estimator on a batch whose tokens are spread over the ranks."""

import torch
from torch import Tensor

from hybrid3d.batch.batch import Batch
from hybrid3d.batch.ragged import Ragged
from hybrid3d.config.schema import Algorithm
from hybrid3d.errors import StepError, describe_exception
from hybrid3d.ppo.advantages import ESTIMATORS, Estimator, Outcomes
from hybrid3d.ppo.kl import kl_estimate


def add_rewards(batch: Batch, config: Algorithm, kl_coefficient: float) -> float | None:
    """Set `batch.tokens.rewards`: each score on its response's last token, less any KL penalty.

    Returns the KL averaged over each response's tokens and then over the responses, or None if
    there is no penalty. A collective.
    """
    tokens, responses = batch.tokens, batch.responses
    tokens.rewards = torch.where(responses.is_last(), responses.spread(batch.scores), 0)
    if not config.use_kl_in_reward:
        return None
    kl = kl_estimate(tokens.old_log_probs, tokens.ref_log_probs, config.kl_penalty)
    tokens.rewards -= kl_coefficient * kl
    return (batch.sum_per_response(kl) / batch.lengths).mean().item()


def add_advantages(batch: Batch, estimator: Estimator, config: Algorithm) -> None:
    """Compute per-token `advantages` and `returns` and add them to the batch. A collective."""
    tokens = batch.tokens
    values = tokens.values.double() if hasattr(tokens, "values") else None
    baselines = torch.tensor([each.baseline for each in batch.trajectories], dtype=torch.float64)
    own = Outcomes(
        tokens.rewards, batch.responses, batch.groups, values, baselines, batch.world.sum
    )
    if estimator in ESTIMATORS.values():
        advantages, returns = estimator(own, config)
    else:
        advantages, returns = _on_the_whole_step(batch, own, estimator, config)
    tokens.advantages, tokens.returns = advantages.float(), returns.float()
    means = batch.sum_per_response(tokens.advantages) / batch.lengths
    for trajectory, mean in zip(batch.trajectories, means.tolist(), strict=True):
        trajectory.advantage = mean


def _on_the_whole_step(
    batch: Batch, own: Outcomes, estimator: Estimator, config: Algorithm
) -> Tensor:
    """Run a custom advantage estimator on rank 0, with the tokens of all ranks.

    Returns the advantages and returns of this rank's tokens, as [2, tokens].
    """
    world, columns = batch.world, [x for x in (own.rewards, own.values) if x is not None]
    shares = world.gather_on_rank0((batch.own, torch.stack(columns).numpy()))
    results: list[Tensor] = []

    def estimate() -> None:
        responses = Ragged(batch.lengths)
        places = [responses.items_of(torch.tensor(indices).long()) for indices, _ in shares]
        whole = torch.empty(len(columns), len(responses.run), dtype=torch.float64)
        for place, (_, values) in zip(places, shares, strict=True):
            whole[:, place] = torch.from_numpy(values)
        critic = whole[1] if len(columns) > 1 else None
        try:
            found = estimator(
                Outcomes(whole[0], responses, own.groups, critic, own.baselines), config
            )
            if [x.shape for x in found] != [whole[0].shape] * 2:
                raise ValueError("it must return advantages and returns, with one item per token")
        except Exception as error:
            raise StepError(
                f"algorithm.adv_estimator failed: {describe_exception(error)}"
            ) from error
        results.extend(torch.stack([x[place].detach().float() for x in found]) for place in places)

    world.broadcast_from_rank0(estimate)
    parts = world.exchange(range(len(results)), [0], lambda rank: results[rank].numpy())
    return torch.from_numpy(parts[0])
