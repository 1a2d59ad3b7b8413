"""The actor's part in a PPO step: its old log-probs and its update."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.batch.ragged import Ragged
from hybrid3d.config import Config
from hybrid3d.config.algorithms import FIXED_AGGREGATION, advantages_need_log_probs
from hybrid3d.ppo.correction import accepted, importance_weights
from hybrid3d.ppo.distillation import divergence
from hybrid3d.ppo.estimation import reward_components
from hybrid3d.ppo.kl import kl_estimate
from hybrid3d.ppo.losses import POLICY_LOSSES, PolicyInputs, PolicyLoss, vanilla
from hybrid3d.training.agreement import check_log_probs
from hybrid3d.training.learner import Learner, Metrics, Terms

COMPONENT = "reward/"  # begins the names of the columns that hold the reward's components


class _LossInputs(NamedTuple):
    """What each term of the actor's loss reads of a micro-batch, after rollout correction."""

    outputs: Tensor
    old_log_probs: Tensor
    scale: Tensor | float  # of each token's policy gradient
    tokens: PerToken
    responses: Ragged


class Actor:
    """Updates the policy. Every method but `objective` is a collective.

    Old log-probs come from the weights that a step begins with, so the first mini-batch gets them
    from its own update's forward pass. Only the other responses need a separate pass.
    """

    def __init__(self, learner: Learner, loss: PolicyLoss, config: Config) -> None:
        self.learner, self._policy_loss, self._config = learner, loss, config
        self._correction = config.algorithm.rollout_correction
        self._normalises = (
            self._correction.weights_the_loss and self._correction.rollout_is_batch_normalize
        )
        self._importance_scale = 1.0
        self._computed: set[int] = set()  # the responses that have old log-probs

    @property
    def needs_all_log_probs_first(self) -> bool:
        """Whether every response needs its old log-probs before the first update.

        That is so with a KL penalty in the reward, with an estimator that may read them, or with
        batch-normalised importance weights.
        """
        return self._normalises or advantages_need_log_probs(self._config)

    def add_old_log_probs(self, batch: Batch, step: int) -> None:
        """Compute the old log-probs of all responses, and check them against vLLM's."""
        self._compute(batch, list(range(len(batch))))
        self._check(batch, step)

    def add_missing_log_probs(self, batch: Batch, step: int) -> None:
        """Compute the old log-probs that are needed outside the first mini-batch.

        The first mini-batch gets its own from its update. Does nothing if the batch has them.
        Bypass mode needs none, and has only the first mini-batch's, for the check and the metrics.
        """
        if not hasattr(batch.tokens, "old_log_probs"):
            first, needed = (
                set(self.learner.mini_batches(batch, step)[0]),
                self._needed(batch, step),
            )
            later = [i for i in range(len(batch)) if needed[i] and i not in first]
            self._compute(batch, [] if self._correction.bypass_mode else later)

    def update(self, batch: Batch, step: int) -> Metrics:
        """Update the actor on each mini-batch of the step."""
        needed, mode = self._needed(batch, step), self._config.policy_loss
        missing: list[int] = []  # the current mini-batch's, if it has no old log-probs yet
        if self._normalises:
            self._importance_scale = 1 / (self._mean_importance(batch) or 1)
        for name, values in reward_components(batch).items() if mode not in POLICY_LOSSES else ():
            setattr(batch.tokens, COMPONENT + name, batch.responses.spread(values.float()))

        def mini_batches() -> Iterator[Batch]:
            for indices in self.learner.mini_batches(batch, step):
                mini = self.learner.weighted(batch, indices)
                mini.tokens.policy_weights = self.learner.weights(mini, FIXED_AGGREGATION.get(mode))
                mini = mini.select([place for place, i in enumerate(indices) if needed[i]])
                missing[:] = [i for i in indices if needed[i] and i not in self._computed]
                if self._correction.bypass_mode and self._computed:
                    missing.clear()
                if missing:
                    del mini.tokens.old_log_probs
                yield mini

        def record_and_check(_: Batch, outputs: Tensor) -> None:
            if missing:
                self._record(batch, missing, outputs)
                self._check(batch, step)

        return self.learner.train(mini_batches(), self.objective, record_and_check)

    def with_log_probs(self, batch: Batch) -> Batch:
        """Return the part of the batch whose old log-probs have been computed."""
        return batch if len(self._computed) == len(batch) else batch.select(sorted(self._computed))

    def objective(self, outputs: Tensor, tokens: PerToken, responses: Ragged) -> Terms:
        """Combine the losses from rewards and from teachers, for the tokens that are accepted."""
        correction, current = self._correction, outputs[0].detach()
        corrected = old = getattr(tokens, "old_log_probs", current)
        if correction.bypass_mode:
            corrected, old = current, tokens.rollout_log_probs
        gap = corrected - tokens.rollout_log_probs
        scale: Tensor | float = 1.0
        if correction.weights_the_loss:
            scale = importance_weights(gap, responses, correction) * self._importance_scale
        rejected = {}
        if correction.rollout_rs:
            kept = accepted(gap, responses, correction)
            weights = {name: getattr(tokens, name) * kept for name in ("weights", "policy_weights")}
            tokens = PerToken(**vars(tokens) | weights)
            rejected = {"rollout_corr/rollout_rs_masked_fraction": ~kept}
        terms = self._terms(_LossInputs(outputs, old, scale, tokens, responses))
        return terms._replace(means=terms.means | rejected)

    def _terms(self, x: _LossInputs) -> Terms:
        config = self._config
        if not config.distillation.enabled:
            return self._from_rewards(x)
        taught = self._from_teachers(x)
        if not config.uses_rewards:
            return taught
        loss, sums, means, _ = self._from_rewards(x)
        loss = loss + config.distillation.distillation_loss.distillation_loss_coef * taught.loss
        return Terms(loss, sums | taught.sums, means | taught.means, taught.extremes)

    def _from_teachers(self, x: _LossInputs) -> Terms:
        """Differentiate the divergence from the teacher, or use it as a negative advantage."""
        outputs, old, scale, tokens, responses = x
        config = self._config.distillation.distillation_loss
        terms, means = values, _ = divergence(outputs, tokens, config)
        if config.use_policy_gradient:
            inputs = PolicyInputs(outputs[0], old, -values.detach(), responses)
            clips = config.model_dump(include={"clip_ratio_low", "clip_ratio_high"})
            terms, clipped = vanilla(inputs, self._config.actor.model_copy(update=clips))
            terms, means = terms * scale, means | clipped
        means = {f"distillation/{name}": value for name, value in means.items()}
        loss = tokens.weights * terms
        return Terms(loss, {"distillation/loss": loss}, means, {"distillation/loss": values})

    def _from_rewards(self, x: _LossInputs) -> Terms:
        """Combine the policy loss, the entropy bonus and the KL loss for each token."""
        outputs, old, scale, tokens, responses = x
        config, (log_probs, entropy), columns = self._config.actor, outputs[:2], vars(tokens)
        components = {
            k.removeprefix(COMPONENT): v for k, v in columns.items() if k.startswith(COMPONENT)
        }
        more = entropy, tokens.rollout_log_probs, columns.get("ref_log_probs"), components
        inputs = PolicyInputs(log_probs, old, tokens.advantages, responses, *more)
        terms, means = self._policy_loss(inputs, config)
        loss = tokens.policy_weights * (terms * scale)
        sums, means = {"pg_loss": loss}, means | {"ppo_kl": old - log_probs}
        if config.entropy_coeff:
            loss = loss - config.entropy_coeff * tokens.weights * entropy
        if config.use_kl_loss:
            kl = kl_estimate(log_probs, tokens.ref_log_probs, config.kl_loss_type)
            sums["kl_loss"] = tokens.weights * kl
            means["kl_coef"] = torch.tensor(config.kl_loss_coef)
            loss = loss + config.kl_loss_coef * sums["kl_loss"]
        return Terms(loss, sums, means)

    def _mean_importance(self, batch: Batch) -> float:
        gap = batch.tokens.old_log_probs - batch.tokens.rollout_log_probs
        sums = batch.sum_per_response(importance_weights(gap, batch.responses, self._correction))
        if self._correction.rollout_is == "sequence":
            return (sums / batch.lengths).mean().item()
        return (sums.sum() / batch.lengths.sum()).item()

    def _needed(self, batch: Batch, step: int) -> list[bool]:
        """Return, for each response, whether the update must run the model on it.

        `skip_zero_advantages` skips the responses that can have no gradient. One per mini-batch is
        always kept, so that its log-probs can be checked against vLLM's.
        """
        config = self._config.actor
        skips = config.skip_zero_advantages and self._config.policy_loss in POLICY_LOSSES
        if (
            not skips
            or config.use_kl_loss
            or config.entropy_coeff
            or self._config.distillation.enabled
        ):
            return [True] * len(batch)
        needed = batch.sum_per_response(batch.tokens.advantages.abs()) != 0
        needed[[indices[0] for indices in self.learner.mini_batches(batch, step)]] = True
        return needed.tolist()

    def _compute(self, batch: Batch, indices: list[int]) -> None:
        tokens = batch.tokens
        tokens.old_log_probs, tokens.entropy = torch.zeros(2, len(tokens.rollout_log_probs))
        if self.learner.engine.role.sum_pi_squared:
            tokens.sum_pi_squared = torch.zeros_like(tokens.entropy)
        self._computed = set()
        if indices:
            part = Batch([batch.trajectories[index] for index in indices], batch.world)
            self._record(batch, indices, self.learner.engine.forward(part))

    def _record(self, batch: Batch, indices: list[int], outputs: Tensor) -> None:
        tokens = batch.tokens_of(indices)
        batch.tokens.old_log_probs[tokens], batch.tokens.entropy[tokens] = outputs[:2]
        if self.learner.engine.role.sum_pi_squared:
            batch.tokens.sum_pi_squared[tokens] = outputs[-1]
        self._computed.update(indices)

    def _check(self, batch: Batch, step: int) -> None:
        part = self.with_log_probs(batch)
        check_log_probs(part, part.tokens.old_log_probs, step - 1, self._config)
