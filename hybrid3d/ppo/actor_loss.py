"""The actor's loss: the policy loss, the entropy bonus, the KL loss and distillation together."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hybrid3d import LossInput, Terms
from hybrid3d.config import Config
from hybrid3d.ppo.correction import accepted, importance_weights
from hybrid3d.ppo.distillation import divergence
from hybrid3d.ppo.kl import kl_estimate
from hybrid3d.ppo.losses import PolicyInputs, PolicyLoss, vanilla

COMPONENT = "reward/"  # begins the names of the columns that hold the reward's components


class ActorLoss:
    """A loss for `Session.forward_backward`.

    Its input has the columns that the step has added, among them `policy_weights`: the policy term
    may be aggregated differently from the others. Without `old_log_probs`, the log-probs of this
    very pass are the old ones.
    """

    def __init__(self, policy_loss: PolicyLoss, config: Config) -> None:
        self._policy_loss = policy_loss
        self._config = config
        self._correction = config.algorithm.rollout_correction
        self.importance_scale = 1.0

    def __call__(self, x: LossInput) -> Terms:
        """Apply rollout correction, and return the loss of the tokens that it accepts."""
        correction = self._correction
        current = x.log_probs.detach()
        if correction.bypass_mode:
            old = x.rollout_log_probs
            gap = current - x.rollout_log_probs
        else:
            old = getattr(x, "old_log_probs", current)
            gap = old - x.rollout_log_probs
        scale: Tensor | float = 1.0  # of each token's policy gradient
        if correction.weights_the_loss:
            scale = importance_weights(gap, x.responses, correction) * self.importance_scale
        if not correction.rollout_rs:
            return self._terms(x, old, scale)

        kept = accepted(gap, x.responses, correction)
        x.weights = x.weights * kept
        x.policy_weights = x.policy_weights * kept
        terms = self._terms(x, old, scale)
        rejected = {"rollout_corr/rollout_rs_masked_fraction": ~kept}
        return terms._replace(means={**terms.means, **rejected})

    def _terms(self, x: LossInput, old: Tensor, scale: Tensor | float) -> Terms:
        config = self._config
        if not config.distillation.enabled:
            return self._from_rewards(x, old, scale)
        taught = self._from_teachers(x, old, scale)
        if not config.uses_rewards:
            return taught
        rewarded = self._from_rewards(x, old, scale)
        coefficient = config.distillation.distillation_loss.distillation_loss_coef
        return Terms(
            loss=rewarded.loss + coefficient * taught.loss,
            sums={**rewarded.sums, **taught.sums},
            means={**rewarded.means, **taught.means},
            extremes=taught.extremes,
        )

    def _from_teachers(self, x: LossInput, old: Tensor, scale: Tensor | float) -> Terms:
        """Differentiate the divergence from the teacher, or use it as a negative advantage."""
        config = self._config.distillation.distillation_loss
        values, means = divergence(x, config)
        terms = values
        if config.use_policy_gradient:
            inputs = PolicyInputs(x.log_probs, old, -values.detach(), x.responses)
            clips = config.model_dump(include={"clip_ratio_low", "clip_ratio_high"})
            terms, clipped = vanilla(inputs, self._config.actor.model_copy(update=clips))
            terms = terms * scale
            means |= clipped
        loss = x.weights * terms
        return Terms(
            loss=loss,
            sums={"distillation/loss": loss},
            means=_under("distillation", means),
            extremes={"distillation/loss": values},
        )

    def _from_rewards(self, x: LossInput, old: Tensor, scale: Tensor | float) -> Terms:
        """Combine the policy loss, the entropy bonus and the KL loss for each token."""
        config = self._config.actor
        components = {
            name.removeprefix(COMPONENT): column
            for name, column in vars(x).items()
            if name.startswith(COMPONENT)
        }
        inputs = PolicyInputs(
            log_probs=x.log_probs,
            old_log_probs=old,
            advantages=x.advantages,
            responses=x.responses,
            entropy=x.entropy,
            rollout_log_probs=x.rollout_log_probs,
            ref_log_probs=getattr(x, "ref_log_probs", None),
            components=components,
        )
        terms, logged = self._policy_loss(inputs, config)
        loss = x.policy_weights * (terms * scale)
        sums = {"pg_loss": loss}
        means = logged | {"ppo_kl": old - x.log_probs}
        if config.entropy_coeff:
            loss = loss - config.entropy_coeff * x.weights * x.entropy
        if config.use_kl_loss:
            kl = kl_estimate(x.log_probs, x.ref_log_probs, config.kl_loss_type)
            sums["kl_loss"] = x.weights * kl
            means["kl_coef"] = torch.tensor(config.kl_loss_coef)
            loss = loss + config.kl_loss_coef * sums["kl_loss"]
        return Terms(loss, _under("actor", sums), _under("actor", means))


def _under(section: str, logged: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{section}/{name}": values for name, values in logged.items()}
