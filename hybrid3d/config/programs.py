"""Which config keys are used by `hybrid3d train`, `hybrid3d eval` and a user's own loop."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d.config.keys import PATH_KEYS, matches


class Program(NamedTuple):
    """The config keys that a command or a user's own loop ignores, and those that it overrides."""

    why_unused: Callable[[str], str] = lambda key: ""  # "" for a key that the program acts on
    keeps_unused: bool = True  # else they are checked, and then go back to their defaults
    settings: Mapping[str, Any] = {}  # these win over the user's


TRAINING = Program()

# The keys that only the step and the loop of `hybrid3d train` read.
TRAINER_KEYS = (
    "algorithm.gamma algorithm.lam algorithm.norm_adv_by_std_in_grpo algorithm.kl_* "
    "algorithm.rollout_correction.* @actor.clip_ratio* @actor.entropy_coeff @actor.kl_loss_* "
    "@actor.policy_loss.* @actor.skip_zero_advantages critic.cliprange_value trainer.critic_warmup "
    "trainer.val_before_train trainer.test_freq trainer.save_freq trainer.logger "
    "trainer.log_val_generations trainer.rollout_data_dir"
)
OWN_LOOP = Program(lambda key: "unless your loop reads session.config" * matches(key, TRAINER_KEYS))

EVALUATION_KEYS = (
    "data.val_* data.max_*_length data.filter_overlong_prompts data.truncation data.*_key "
    "data.shuffle data.seed data.apply_chat_template_kwargs* reward.* @nccl_timeout "
    "@model.path @model.dtype @model.trust_remote_code @model.custom_chat_template "
    "@rollout.name @rollout.seed @rollout.ignore_eos @rollout.val_kwargs.* "
    "@rollout.*_parallel_size @rollout.gpu_memory_utilization @rollout.max_* @rollout.enable_* "
    "@rollout.decode_steps @rollout.enforce_eager @rollout.engine_kwargs.* trainer.nnodes "
    "trainer.n_gpus_per_node trainer.device trainer.validation_data_dir trainer.default_local_dir "
    "trainer.*_name @rollout.fused_decode @rollout.stop* @rollout.multi_turn.* @rollout.agent.*"
)


def evaluation(checkpoint: Path | None) -> Program:
    """Return the keys that `hybrid3d eval` ignores and overrides, as a `Program`.

    If `checkpoint` is given, it replaces the actor's model path.
    """
    settings: dict[str, Any] = {"algorithm.adv_estimator": "grpo", "trainer.val_only": True}
    if checkpoint:
        settings[PATH_KEYS["actor"]] = str(checkpoint / "actor" / "huggingface")

    def why_unused(key: str) -> str:
        if checkpoint and key == PATH_KEYS["actor"]:
            return "the checkpoint has the model"
        return "" if matches(key, EVALUATION_KEYS) else "`hybrid3d eval` does not use it"

    return Program(why_unused, False, settings)
