"""Looks up the advantage estimator and the policy loss that a config names."""

from typing import NamedTuple

from hybrid3d.config import Config
from hybrid3d.imports import choose
from hybrid3d.ppo.advantages import ESTIMATORS, Estimator
from hybrid3d.ppo.losses import POLICY_LOSSES, PolicyLoss


class Functions(NamedTuple):
    """The advantage estimator and the policy loss, which together define an RL algorithm."""

    estimator: Estimator
    policy_loss: PolicyLoss


def choose_algorithm(config: Config) -> Functions:
    """Return the config's advantage estimator and policy loss, importing any custom ones."""
    loss_key = "actor_rollout_ref.actor.policy_loss.loss_mode"
    return Functions(
        choose(ESTIMATORS, config.algorithm.adv_estimator, "algorithm.adv_estimator"),
        choose(POLICY_LOSSES, config.policy_loss, loss_key),
    )
