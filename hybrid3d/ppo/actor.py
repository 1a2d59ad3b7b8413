"""The actor's part in a PPO step: its old log-probs and its update."""

import torch

from hybrid3d import GeneratedBatch, PerToken, Session
from hybrid3d.config.algorithms import FIXED_AGGREGATION, advantages_need_log_probs
from hybrid3d.ppo.actor_loss import COMPONENT, ActorLoss
from hybrid3d.ppo.correction import importance_weights
from hybrid3d.ppo.losses import POLICY_LOSSES, PolicyLoss

# The actor's outputs under the step's first weights are kept as these columns of the batch.
OLD_OUTPUTS = {
    "log_probs": "old_log_probs",
    "entropy": "entropy",
    "sum_pi_squared": "sum_pi_squared",
}


class Actor:
    """Updates the policy. Every method is a collective.

    Old log-probs come from the weights that a step begins with, so the first mini-batch gets them
    from its own update's forward pass. Only the other responses need a separate pass.
    """

    def __init__(self, session: Session, policy_loss: PolicyLoss) -> None:
        self.session = session
        self._config = session.config
        self._loss = ActorLoss(policy_loss, session.config)
        self._correction = session.config.algorithm.rollout_correction
        self._normalises = (
            self._correction.weights_the_loss and self._correction.rollout_is_batch_normalize
        )
        self._computed: set[int] = set()  # the responses that have old log-probs

    @property
    def needs_all_log_probs_first(self) -> bool:
        """Whether every response needs its old log-probs before the first update.

        That is so with a KL penalty in the reward, with an estimator that may read them, or with
        batch-normalised importance weights.
        """
        return self._normalises or advantages_need_log_probs(self._config)

    def add_old_log_probs(self, batch: GeneratedBatch) -> None:
        """Compute the old log-probs of all responses, and check them against vLLM's."""
        self._compute(batch, list(range(len(batch))))
        self._check(batch)

    def add_missing_log_probs(self, batch: GeneratedBatch) -> None:
        """Compute the old log-probs that are needed outside the first mini-batch.

        The first mini-batch gets its own from its update. Does nothing if the batch has them.
        Bypass mode needs none, and has only the first mini-batch's, for the check and the metrics.
        """
        if hasattr(batch.tokens, "old_log_probs"):
            return
        later = []
        if not self._correction.bypass_mode:
            mini_batches = self.session.mini_batches(batch)
            first = set(mini_batches[0])
            needed = self._needed(batch, mini_batches)
            later = [index for index in range(len(batch)) if needed[index] and index not in first]
        self._compute(batch, later)

    def update(self, batch: GeneratedBatch) -> dict[str, float]:
        """Update the actor on each mini-batch of the step."""
        session = self.session
        mini_batches = session.mini_batches(batch)
        needed = self._needed(batch, mini_batches)
        if self._normalises:
            self._loss.importance_scale = 1 / (self._mean_importance(batch) or 1)
        if self._config.policy_loss not in POLICY_LOSSES:  # A user's own loss may read them.
            for name, values in batch.components.items():
                setattr(batch.tokens, COMPONENT + name, batch.responses.spread(values.float()))

        with session.updating("actor", len(mini_batches)) as metrics:
            for indices in mini_batches:
                mini = self._weighted(batch.select(indices))
                mini = mini.select([place for place, index in enumerate(indices) if needed[index]])
                missing = self._missing([index for index in indices if needed[index]])
                if missing:
                    del mini.tokens.old_log_probs
                outputs = session.forward_backward(mini, self._loss)
                if missing:
                    self._record(batch, missing, outputs)
                    self._check(batch)
                session.optim_step()
        return metrics

    def with_log_probs(self, batch: GeneratedBatch) -> GeneratedBatch:
        """Return the part of the batch whose old log-probs have been computed."""
        if len(self._computed) == len(batch):
            return batch
        return batch.select(sorted(self._computed))

    def _weighted(self, mini: GeneratedBatch) -> GeneratedBatch:
        """Fix the weights of a mini-batch's tokens, before any response is left out of it."""
        policy_mode = FIXED_AGGREGATION.get(self._config.policy_loss)
        mini.tokens.weights = self.session.loss_weights(mini)
        mini.tokens.policy_weights = self.session.loss_weights(mini, mode=policy_mode)
        return mini

    def _missing(self, indices: list[int]) -> list[int]:
        """Return those of a mini-batch's responses whose old log-probs its update must give."""
        if self._correction.bypass_mode and self._computed:
            return []
        return [index for index in indices if index not in self._computed]

    def _mean_importance(self, batch: GeneratedBatch) -> float:
        gap = batch.tokens.old_log_probs - batch.tokens.rollout_log_probs
        sums = batch.sum_per_response(importance_weights(gap, batch.responses, self._correction))
        if self._correction.rollout_is == "sequence":
            return (sums / batch.lengths).mean().item()
        return (sums.sum() / batch.lengths.sum()).item()

    def _needed(self, batch: GeneratedBatch, mini_batches: list[list[int]]) -> list[bool]:
        """Return, for each response, whether the update must run the model on it.

        `skip_zero_advantages` skips the responses that can have no gradient. One per mini-batch is
        always kept, so that its log-probs can be checked against vLLM's.
        """
        config = self._config
        skips = config.actor.skip_zero_advantages and config.policy_loss in POLICY_LOSSES
        has_other_terms = (
            config.actor.use_kl_loss or config.actor.entropy_coeff or config.distillation.enabled
        )
        if not skips or has_other_terms:
            return [True] * len(batch)
        needed = batch.sum_per_response(batch.tokens.advantages.abs()) != 0
        needed[[indices[0] for indices in mini_batches]] = True
        return needed.tolist()

    def _compute(self, batch: GeneratedBatch, indices: list[int]) -> None:
        self._computed = set()
        outputs = PerToken(log_probs=torch.empty(0), entropy=torch.empty(0))
        if indices:
            part = batch.select(indices)
            part.tokens = PerToken()  # The column `other_ids` would ask for more outputs.
            outputs = self.session.forward(part)
        for name, column in OLD_OUTPUTS.items():
            if hasattr(outputs, name):
                setattr(batch.tokens, column, torch.zeros(batch.num_tokens))
        self._record(batch, indices, outputs)

    def _record(self, batch: GeneratedBatch, indices: list[int], outputs: PerToken) -> None:
        places = batch.tokens_of(indices)
        for name, column in OLD_OUTPUTS.items():
            if hasattr(outputs, name):
                getattr(batch.tokens, column)[places] = getattr(outputs, name)
        self._computed.update(indices)

    def _check(self, batch: GeneratedBatch) -> None:
        part = self.with_log_probs(batch)
        self.session.check_log_probs(part, part.tokens.old_log_probs)
