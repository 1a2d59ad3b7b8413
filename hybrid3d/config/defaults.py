"""Defaults that depend on other keys or on the planner, and how they are filled in."""

from collections.abc import Mapping
from math import ceil
from operator import attrgetter
from typing import Any

from hybrid3d.config.copies import Rule, with_derived, with_resolved
from hybrid3d.config.environments import environments_of
from hybrid3d.config.keys import full, matches
from hybrid3d.config.schema import Config

# Keys that the planner chooses, on GPUs, when they are left out or given as `auto`.
AUTO_PATTERNS = (
    "*.megatron.tensor_* *.megatron.pipeline_* *.megatron.expert_* @rollout.*_parallel_size "
    "*.megatron.context_* *.megatron.*_offload *_max_token_len_per_gpu"
)

# The default of each key: the name of another key, or a description and a function of the config.
# They are filled in this order.
_DERIVED: dict[str, str | tuple[str, Rule]] = {
    "@actor.strategy": "@strategy",
    "@ref.strategy": "@actor.strategy",
    "critic.strategy": "@actor.strategy",
    "reward.reward_model.strategy": "@actor.strategy",
    "distillation.teacher.strategy": "@actor.strategy",
    "@ref.fsdp_config.fsdp_size": "@actor.fsdp_config.fsdp_size",
    "@ref.fsdp_config.forward_prefetch": "@actor.fsdp_config.forward_prefetch",
    "critic.model.enable_activation_offload": "@model.enable_activation_offload",
    "data.gen_batch_size": "data.train_batch_size",
    "data.train_files": ("the environments' own tasks", lambda c: _own_tasks(c, held_out=False)),
    "data.val_files": (
        "the environments' held-out tasks, unless `train_files` is set",
        lambda c: _own_tasks(c, held_out=True) if is_left_out(c, "data.train_files") else [],
    ),
    "@actor.ppo_mini_batch_size": (
        "256 if that divides the batch, else the batch",
        lambda c: c.data.train_batch_size if c.data.train_batch_size % 256 else 256,
    ),
    "@actor.use_dynamic_bsz": (
        "true unless a micro-batch size is set",
        lambda c: not any(micro_batch_sizes(c.actor, "ppo_")),
    ),
    "@actor.clip_ratio_low": "@actor.clip_ratio",
    "@actor.clip_ratio_high": "@actor.clip_ratio",
    "@actor.megatron.overlap_grad_reduce": "@actor.megatron.overlap_param_gather",
    "@rollout.seed": "data.seed",
    "@rollout.data_parallel_size": (
        "`expert_parallel_size` over the generation TP",
        lambda c: -(-c.rollout.expert_parallel_size // c.rollout.tensor_model_parallel_size),
    ),
    "@rollout.max_model_len": (
        "the prompt and response limits together",
        lambda c: c.data.max_prompt_length + c.data.max_response_length,
    ),
    "@rollout.val_kwargs.do_sample": (
        "true if the temperature is above 0",
        lambda c: c.rollout.val_kwargs.temperature > 0,
    ),
    "@rollout.log_prob_use_dynamic_bsz": (
        "true, unless a micro-batch size is set and the actor's `use_dynamic_bsz` is false",
        lambda c: _sizes_by_tokens(c, c.rollout, "log_prob_"),
    ),
    "@ref.log_prob_use_dynamic_bsz": (
        "true, unless a micro-batch size is set and the actor's `use_dynamic_bsz` is false",
        lambda c: _sizes_by_tokens(c, c.actor_rollout_ref.ref, "log_prob_"),
    ),
    "@rollout.log_prob_max_token_len_per_gpu": "@actor.ppo_max_token_len_per_gpu",
    "@ref.log_prob_max_token_len_per_gpu": "@rollout.log_prob_max_token_len_per_gpu",
    "@ref.megatron.tensor_model_parallel_size": "@actor.megatron.tensor_model_parallel_size",
    "@ref.megatron.pipeline_model_parallel_size": "@actor.megatron.pipeline_model_parallel_size",
    "@ref.megatron.context_parallel_size": "@actor.megatron.context_parallel_size",
    "@ref.megatron.expert_model_parallel_size": "@actor.megatron.expert_model_parallel_size",
    "@ref.megatron.expert_tensor_parallel_size": "@actor.megatron.expert_tensor_parallel_size",
    "distillation.teacher.log_prob_use_dynamic_bsz": (
        "true unless a micro-batch size is set",
        lambda c: not any(micro_batch_sizes(c.distillation.teacher, "log_prob_")),
    ),
    "distillation.teacher.log_prob_max_token_len_per_gpu": (
        "@rollout.log_prob_max_token_len_per_gpu"
    ),
    "distillation.distillation_loss.clip_ratio_low": "distillation.distillation_loss.clip_ratio",
    "distillation.distillation_loss.clip_ratio_high": "distillation.distillation_loss.clip_ratio",
    "algorithm.rollout_correction.rollout_is": (
        "`token` with partial rollouts or an FP8 KV cache, else null",
        lambda c: "token" if c.partial_rollouts or c.rollout.fp8_cache else None,
    ),
    "algorithm.rollout_correction.bypass_mode": (
        "false, unless the actor's `loss_mode` is `bypass_mode`",
        lambda c: c.actor.policy_loss.loss_mode == "bypass_mode",
    ),
    "critic.enable": (
        "true for `gae`, if the loss uses rewards",
        lambda c: c.algorithm.adv_estimator == "gae" and c.uses_rewards,
    ),
    "critic.model.path": "@model.path",
    "@model.enable_gradient_checkpointing": (
        "false, unless the actor's `recompute_granularity` is `full`",
        lambda c: recomputes(c.actor),
    ),
    "critic.model.enable_gradient_checkpointing": (
        "the actor's, unless its own `recompute_granularity` is `full`",
        lambda c: c.model.enable_gradient_checkpointing or recomputes(c.critic),
    ),
    "critic.ppo_mini_batch_size": "@actor.ppo_mini_batch_size",
    "critic.ppo_epochs": "@actor.ppo_epochs",
    "critic.shuffle": "@actor.shuffle",
    "critic.loss_agg_mode": "@actor.loss_agg_mode",
    "critic.loss_scale_factor": "@actor.loss_scale_factor",
    "critic.use_dynamic_bsz": (
        "true, unless a micro-batch size is set and the actor's `use_dynamic_bsz` is false",
        lambda c: _sizes_by_tokens(c, c.critic, "ppo_"),
    ),
    "critic.ppo_max_token_len_per_gpu": (
        "twice the actor's",
        lambda c: 2 * c.actor.ppo_max_token_len_per_gpu,
    ),
    "critic.forward_max_token_len_per_gpu": "critic.ppo_max_token_len_per_gpu",
    "critic.megatron.overlap_grad_reduce": "critic.megatron.overlap_param_gather",
    "reward.reward_kwargs.max_resp_len": "data.max_response_length",
    "reward.reward_model.rule_weight": (
        "1 with a custom reward function, else 0",
        lambda c: float(c.reward.has_own_function),
    ),
    "reward.reward_model.forward_max_token_len_per_gpu": "critic.forward_max_token_len_per_gpu",
    "reward.reward_model.use_dynamic_bsz": (
        "true unless a micro-batch size is set",
        lambda c: not any(micro_batch_sizes(c.reward.reward_model, "")),
    ),
    "trainer.v1.sampler.max_off_policy_threshold": (
        "4, or what `num_warmup_batches` needs if that is more",
        lambda c: max(4, ceil(c.trainer.v1.colocate_async.num_warmup_batches) + 1),
    ),
    "trainer.default_local_dir": (
        "`checkpoints/PROJECT/EXPERIMENT`",
        lambda c: f"checkpoints/{c.trainer.project_name}/{c.trainer.experiment_name}",
    ),
}
DERIVED_DEFAULTS = {full(key): rule for key, rule in _DERIVED.items()}


def recomputes(section: Any) -> bool:
    """Return whether a model's config section sets Megatron's `recompute_granularity` to full."""
    return section.megatron.override_transformer_config.recompute_granularity == "full"


def micro_batch_sizes(section: Any, prefix: str) -> tuple[Any, Any]:
    """Return `{prefix}micro_batch_size_per_gpu` and `{prefix}micro_batch_size`, None if unset."""
    name = f"{prefix}micro_batch_size"
    return getattr(section, f"{name}_per_gpu"), getattr(section, name)


def _own_tasks(config: Config, held_out: bool) -> list[str]:
    return [each.file_name(held_out) for each in environments_of(config.rollout.agent)]


def _sizes_by_tokens(config: Config, section: Any, prefix: str) -> bool:
    return config.actor.use_dynamic_bsz or not any(micro_batch_sizes(section, prefix))


def is_auto(key: str) -> bool:
    """Return whether the planner may choose this key's value."""
    return matches(key, AUTO_PATTERNS)


def is_left_out(config: Config, key: str) -> bool:
    """Return whether the user has left the key to its default or to the planner."""
    section, _, name = key.rpartition(".")
    return name not in attrgetter(section)(config).model_fields_set


def filled_in(config: Config) -> Config:
    """Return a config as it was validated, with the derived defaults of the keys left out."""
    return with_derived(config, _rules_of_left_out(config).items())


class Choices:
    """Makes the configs that a loaded one becomes under the planner's choices."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._rules = _rules_of_left_out(config)

    def config_with(self, chosen: Mapping[str, Any]) -> Config:
        """Return the config with these values of keys left out, and the defaults that follow."""
        rules = ((key, rule) for key, rule in self._rules.items() if key not in chosen)
        return with_derived(with_resolved(self._config, chosen), rules)


def _rules_of_left_out(config: Config) -> dict[str, Rule]:
    rules = {}
    for key, default in DERIVED_DEFAULTS.items():
        if is_left_out(config, key):
            rules[key] = attrgetter(full(default)) if isinstance(default, str) else default[1]
    return rules
