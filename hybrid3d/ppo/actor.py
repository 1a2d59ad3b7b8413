"""The actor's old log-probs, their check against vLLM's, and its update."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hybrid3d.batch.batch import Batch, PerToken, known
from hybrid3d.batch.ragged import Ragged
from hybrid3d.config import Config
from hybrid3d.errors import Disagreement
from hybrid3d.ppo.kl import kl_estimate
from hybrid3d.ppo.losses import (
    FIXED_AGGREGATION,
    POLICY_LOSSES,
    PolicyInputs,
    PolicyLoss,
    importance_weights,
)
from hybrid3d.training.learner import Learner, Metrics, Trainable

TOLERANCES = {"float32": 0.01, "bfloat16": 0.25, "fp8": 1.0}


class Actor(Learner):
    """The first update of a step runs on the weights that generated. Its own forward pass
    therefore gives its old log-probs, and only the other responses need a pass for theirs."""

    def __init__(
        self, engine: Trainable, loss: PolicyLoss, config: Config, total_steps: int
    ) -> None:
        super().__init__(engine, config.actor, config, total_steps)
        self._policy_loss, self._correction = loss, config.algorithm.rollout_correction
        self._importance_scale = 1.0
        self._measured: set[int] = set()  # the samples that have old log-probs

    @property
    def needs_all_log_probs_first(self) -> bool:
        normalised = (
            bool(self._correction.rollout_is) and self._correction.rollout_is_batch_normalize
        )
        return self.config.algorithm.use_kl_in_reward or normalised

    def add_old_log_probs(self, batch: Batch) -> None:
        self._measure(batch, list(range(len(batch.samples))))
        self._check(batch)

    def add_later_log_probs(self, batch: Batch, step: int) -> None:
        """Those of the responses that the step's first update does not see. Needs advantages."""
        if batch.tokens.old_log_probs is None:
            first, needed = set(self.mini_batches(batch, step)[0]), self._needed(batch, step)
            self._measure(batch, [i for i in range(len(needed)) if needed[i] and i not in first])

    def update(self, batch: Batch, step: int) -> Metrics:
        needed = self._needed(batch, step)
        unmeasured: list[int] = []  # of the current mini-batch: all of the first, or none
        if self._correction.rollout_is and self._correction.rollout_is_batch_normalize:
            self._importance_scale = 1 / self._mean_importance(batch)

        def weighted() -> Iterator[Batch]:
            for indices in self.mini_batches(batch, step):
                mini = batch.select(indices)
                mini.tokens.weights = self.weights(mini)
                mode = FIXED_AGGREGATION.get(self.config.actor.policy_loss.loss_mode)
                mini.tokens.policy_weights = self.weights(mini, mode)
                mini = mini.select([place for place, i in enumerate(indices) if needed[i]])
                unmeasured[:] = [i for i in indices if needed[i] and i not in self._measured]
                if unmeasured:
                    mini.tokens.old_log_probs = None
                yield mini

        def record_and_check(outputs: Tensor) -> None:
            if unmeasured:
                self._record(batch, unmeasured, outputs)
                self._check(batch)

        return self.train(weighted(), record_and_check)

    def measured(self, batch: Batch) -> Batch:
        """The part of the batch that went through the trainer."""
        return batch.select(sorted(self._measured))

    def objective(
        self, outputs: Tensor, tokens: PerToken, responses: Ragged
    ) -> tuple[Tensor, dict[str, Tensor]]:
        config, weights = self.config.actor, known(tokens.weights)
        log_probs, entropy = outputs
        old = log_probs.detach() if tokens.old_log_probs is None else tokens.old_log_probs
        inputs = PolicyInputs(log_probs, old, known(tokens.advantages), responses)
        terms, logged = self._policy_loss(inputs, config)
        if self._correction.rollout_is:
            terms = terms * self._importance(old, tokens, responses) * self._importance_scale
        loss = (known(tokens.policy_weights) * terms).sum()
        logged = logged | {"pg_loss": loss, "ppo_kl": old - log_probs}
        if config.entropy_coeff:
            loss = loss - config.entropy_coeff * (weights * entropy).sum()
        if config.use_kl_loss:
            kl = kl_estimate(log_probs, known(tokens.ref_log_probs), config.kl_loss_type)
            logged |= {
                "kl_loss": (weights * kl).sum(),
                "kl_coef": torch.tensor(config.kl_loss_coef),
            }
            loss = loss + config.kl_loss_coef * logged["kl_loss"]
        return loss, logged

    def _importance(self, old: Tensor, tokens: PerToken, responses: Ragged) -> Tensor:
        weights = importance_weights(old, tokens.rollout_log_probs, responses, self._correction)
        return weights.clamp(max=self._correction.rollout_is_threshold)

    def _mean_importance(self, batch: Batch) -> float:
        weights = self._importance(known(batch.tokens.old_log_probs), batch.tokens, batch.responses)
        if self._correction.rollout_is == "sequence":
            weights = batch.responses.mean(weights)
        return weights.mean().item()

    def _needed(self, batch: Batch, step: int) -> list[bool]:
        """Which responses can have a gradient, and one per mini-batch for the check and logs."""
        config = self.config.actor
        built_in = config.policy_loss.loss_mode in POLICY_LOSSES
        if (
            not (config.skip_zero_advantages and built_in)
            or config.use_kl_loss
            or config.entropy_coeff
        ):
            return [True] * len(batch.samples)
        needed = batch.responses.sum(known(batch.tokens.advantages).abs()) != 0
        needed[[indices[0] for indices in self.mini_batches(batch, step)]] = True
        return needed.tolist()

    def _measure(self, batch: Batch, indices: list[int]) -> None:
        tokens = batch.tokens
        tokens.old_log_probs, tokens.entropy = torch.zeros(2, len(tokens.rollout_log_probs))
        self._measured = set()
        if indices:
            self._record(batch, indices, self.engine.forward([batch.episodes[i] for i in indices]))

    def _record(self, batch: Batch, indices: list[int], outputs: Tensor) -> None:
        tokens = batch.tokens_of(indices)
        known(batch.tokens.old_log_probs)[tokens], known(batch.tokens.entropy)[tokens] = outputs
        self._measured.update(indices)

    def _check(self, batch: Batch) -> None:
        tokens = self.measured(batch).tokens
        gap = (known(tokens.old_log_probs) - tokens.rollout_log_probs).abs().mean().item()
        precision = "fp8" if self.config.model.fp8 else str(self.config.model.dtype)
        tolerance = self.config.rollout.logprob_tolerance or TOLERANCES[precision]
        if not gap <= tolerance:
            raise Disagreement(
                f"vLLM's and the trainer's log-probs differ by {gap:.3g} on average, more than "
                f"actor_rollout_ref.rollout.logprob_tolerance={tolerance}: they are not running "
                "the same model"
            )
