"""The names of the built-in algorithms, kept apart so that the planner need not import torch."""

import re
from operator import attrgetter

from hybrid3d.config.keys import full
from hybrid3d.config.limits import shorten
from hybrid3d.config.schema import Config

GRPO = "grpo", "grpo_vectorized"
TOKEN_BASELINES = "optimal_token_baseline", "tir_optimal_token_baseline"
# The advantage estimators that compare a response with the others to the same prompt.
GROUP_ESTIMATORS = (
    *GRPO,
    *TOKEN_BASELINES,
    *("rloo", "rloo_vectorized", "reinforce_plus_plus_baseline", "gpg", "gdpo"),
)
# Each key that names a function in `hybrid3d.ppo`, and the names that it may have.
BUILT_IN = {
    "algorithm.adv_estimator": ("gae", *GROUP_ESTIMATORS, "reinforce_plus_plus", "remax"),
    "@actor.policy_loss.loss_mode": (
        *("vanilla", "gspo", "cispo", "sapo", "geo_mean", "gpg", "dppo_tv", "dppo_kl"),
        "bypass_mode",
    ),
}
FIXED_AGGREGATION = dict.fromkeys(["gspo", "sapo", "geo_mean"], "seq-mean-token-mean")


def advantages_need_log_probs(config: Config) -> bool:
    """Tell whether a KL penalty in the reward, or the estimator, may read the old log-probs."""
    name = config.algorithm.adv_estimator
    reads = name in TOKEN_BASELINES or not name.isidentifier()
    return config.uses_rewards and (config.algorithm.use_kl_in_reward or reads)


def unknown_algorithms(config: Config) -> list[str]:
    """Return a message for an estimator or a loss that is neither built in nor an import path."""
    given = {key: attrgetter(full(key))(config) for key in BUILT_IN}
    return [
        f"{full(key)}={shorten(name)} is none of {', '.join(BUILT_IN[key])}, nor file.py:function"
        for key, name in given.items()
        if name not in BUILT_IN[key] and not re.fullmatch(r".+[.:]\w+", name)
    ]
