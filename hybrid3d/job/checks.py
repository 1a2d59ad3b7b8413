"""Refuses settings that are each valid alone but contradict one another or the models."""

from hybrid3d.config import Config
from hybrid3d.config.algorithms import unknown_algorithms
from hybrid3d.config.correction import rejection_rules
from hybrid3d.config.keys import ROLLOUT, path_key
from hybrid3d.config.limits import MAX_RESPONSES
from hybrid3d.errors import InputError
from hybrid3d.job.role import Role
from hybrid3d.job.schedule import schedule_of
from hybrid3d.models.hub import checkpoint_of
from hybrid3d.runs.folder import root


def check_batch_sizes(config: Config) -> None:
    """Refuse a batch whose prompts and samples per prompt multiply to too many responses."""
    for name in "train_batch_size", "gen_batch_size":
        prompts, n = getattr(config.data, name), config.rollout.n
        if prompts * n > MAX_RESPONSES:
            raise InputError(
                f"data.{name} x {ROLLOUT}.n = {prompts} x {n}: "
                f"a batch may have at most {MAX_RESPONSES} responses"
            )


def check_staleness(config: Config) -> None:
    """Refuse partial-rollout settings that start more prompts than can be trained on in time.

    The responses to the surplus prompts would exceed `max_off_policy_threshold`.
    """
    schedule, v1 = schedule_of(config), config.trainer.v1
    if schedule.in_flight > (schedule.max_lag + 1) * schedule.per_round:
        raise InputError(
            f"trainer.v1.colocate_async.num_warmup_batches={v1.colocate_async.num_warmup_batches:g}"
            " must be at least 1 below trainer.v1.sampler.max_off_policy_threshold="
            f"{v1.sampler.max_off_policy_threshold}, as each batch ahead waits for one more step"
        )


def check_lengths(config: Config, roles: dict[str, Role]) -> None:
    """Refuse length limits that exceed a model's context or what vLLM is set to accept."""
    data, rollout = config.data, config.rollout
    positions = roles["actor"].model.max_positions
    longest = data.max_prompt_length + data.max_response_length
    keys = "data.max_prompt_length + data.max_response_length"
    limits = f"{keys if config.generates else 'data.max_length'} = {longest}"
    for name, role in roles.items():
        if name != "reward_model" and longest > role.model.max_positions:
            raise InputError(
                f"{limits} is more than the {name}'s {role.model.max_positions} positions"
            )
    if not longest <= rollout.max_model_len <= positions:
        raise InputError(
            f"{ROLLOUT}.max_model_len={rollout.max_model_len} must lie between {limits} and the "
            f"model's {positions} positions"
        )
    if (
        not rollout.enable_chunked_prefill
        and rollout.max_num_batched_tokens < rollout.max_model_len
    ):
        raise InputError(
            f"without chunked prefill, {ROLLOUT}.max_num_batched_tokens must be at least "
            f"{rollout.max_model_len}, the longest sequence"
        )


def check_algorithm(config: Config) -> None:
    """Refuse an unknown estimator or loss, and algorithm settings that cannot work together."""
    algorithm, extras = config.algorithm, config.reward.reward_kwargs
    if unknown := unknown_algorithms(config):
        raise InputError("\n".join(unknown))
    keys, weights = algorithm.gdpo_reward_keys, algorithm.gdpo_reward_weights
    if algorithm.adv_estimator == "gdpo" and (not keys or len(weights) not in (0, len(keys))):
        raise InputError(
            "gdpo needs algorithm.gdpo_reward_keys, which lists keys that the reward function "
            "returns, and either no algorithm.gdpo_reward_weights or one for each"
        )
    rejection_rules(algorithm.rollout_correction)
    if algorithm.adv_estimator == "gae" and config.uses_rewards and not config.critic.enable:
        raise InputError("algorithm.adv_estimator=gae needs critic.enable=true")
    filtering = algorithm.filter_groups
    if filtering.enable and filtering.metric == "seq_final_reward" and algorithm.use_kl_in_reward:
        raise InputError(
            "algorithm.filter_groups.metric=seq_final_reward: the KL penalty makes nearly every "
            "group differ, so nothing would be filtered; use seq_reward"
        )
    overlong = extras.overlong_buffer_cfg
    if overlong.enable and not 0 < overlong.len <= extras.max_resp_len:
        raise InputError(
            f"reward.reward_kwargs.overlong_buffer_cfg.len={overlong.len} must lie between 1 and "
            f"the response limit ({extras.max_resp_len})"
        )
    if config.trainer.val_only and not config.data.val_files:
        raise InputError("trainer.val_only needs data.val_files")


def check_distillation(config: Config) -> None:
    """Refuse distillation without a teacher for each row, or with a loss that cannot learn."""
    section, key = config.distillation, "distillation.distillation_loss"
    if not section.enabled:
        return
    if not (teachers := section.teachers):
        raise InputError("distillation needs distillation.teacher_models.teacher_model.model_path")
    for name, each in section.teacher_models.items():
        if each.key and not each.model_path and name != "teacher_model":  # verl's has a default.
            raise InputError(f"distillation.teacher_models.{name} has no model_path")
    keys = {each.key for each in teachers.values()} - {None}
    if len(keys) < len(teachers) > 1:
        raise InputError("each of several distillation.teacher_models needs a key of its own")
    loss = section.distillation_loss
    if loss.loss_mode in ("k1", "kl") and not loss.use_policy_gradient:
        raise InputError(
            f"{key}.loss_mode={loss.loss_mode} needs {key}.use_policy_gradient=true, as its own "
            "gradient does not depend on the teacher"
        )
    if not loss.use_task_rewards and (
        config.critic.enable or config.algorithm.filter_groups.enable
    ):
        raise InputError(f"a critic and algorithm.filter_groups need {key}.use_task_rewards=true")


def check_sources(config: Config, roles: dict[str, Role]) -> None:
    """Refuse a model that is a checkpoint in the output folder, which the run may move or prune."""
    for name, role in roles.items() if not config.trainer.val_only else ():
        checkpoint = checkpoint_of(role.folder)
        if checkpoint and checkpoint.resolve().parent == root(config.trainer).resolve():
            raise InputError(
                f"{path_key(name)} is a checkpoint of trainer.default_local_dir; give this run "
                "another folder or trainer.experiment_name"
            )
