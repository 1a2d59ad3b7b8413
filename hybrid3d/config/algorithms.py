"""The names of the built-in algorithms, kept apart so that the planner need not import torch."""

# The advantage estimators that compare a response with the others to the same prompt.
GROUP_ESTIMATORS = "grpo", "rloo", "reinforce_plus_plus_baseline"
# Each key that names a function in `hybrid3d.ppo`, and the names that it may have.
BUILT_IN = {
    "algorithm.adv_estimator": ("gae", *GROUP_ESTIMATORS, "reinforce_plus_plus", "remax"),
    "@actor.policy_loss.loss_mode": ("vanilla", "gspo", "cispo"),
}
