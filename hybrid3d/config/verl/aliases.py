"""The other names under which verl's versions and backends know the schema's keys."""

from functools import lru_cache

from hybrid3d.config.keys import ROLE_KEYS, full

# Each alias of a key or of a whole section, and its name in the schema. Every alias that matches
# is applied, in this order.
ALIASES = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_manager.name": "reward.reward_manager.name",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.overlong_buffer": "reward.reward_kwargs.overlong_buffer_cfg",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.model.trust_remote_code": "reward.reward_model.trust_remote_code",
    "reward_model.model.fsdp_config": "reward.reward_model.fsdp_config",
    "critic.model.fsdp_config": "critic.fsdp_config",
    "critic.fsdp": "critic.fsdp_config",
    "reward_model": "reward.reward_model",
    "trainer.seed": "data.seed",
    "data.trust_remote_code": "@model.trust_remote_code",
    "@actor.megatron.router_replay": "@actor.router_replay",
    "@actor.policy_loss.rollout_correction": "algorithm.rollout_correction",
    "@actor.policy_loss.tau_pos": "@actor.tau_pos",
    "@actor.policy_loss.tau_neg": "@actor.tau_neg",
    "@actor.megatron.seed": "@rollout.seed",
    "@actor.megatron.dtype": "@model.dtype",
    "@actor.fsdp_config.dtype": "@model.dtype",
    "@actor.fsdp_config.mixed_precision.param_dtype": "@model.dtype",
    "@model.freeze_vision_tower": "@actor.freeze_vision_tower",
    "critic.model.freeze_vision_tower": "critic.freeze_vision_tower",
    "@rollout.dtype": "@model.dtype",
    "@rollout.engine": "@rollout.name",
    "@rollout.tp_size": "@rollout.tensor_model_parallel_size",
    "use_dynamic_bsz": "@actor.use_dynamic_bsz",
    "ppo_max_token_len_per_gpu": "@actor.ppo_max_token_len_per_gpu",
    "entropy_from_logits_with_chunking": "@actor.entropy_from_logits_with_chunking",
    "log_prob_max_token_len_per_gpu": "@rollout.log_prob_max_token_len_per_gpu",
    "enable_gradient_checkpointing": "@model.enable_gradient_checkpointing",
    "enable_activation_offload": "@model.enable_activation_offload",
}
for role in ROLE_KEYS.values():
    ALIASES |= {
        f"{role}.fsdp_config.tp_size": f"{role}.megatron.tensor_model_parallel_size",
        f"{role}.fsdp_config.pp_size": f"{role}.megatron.pipeline_model_parallel_size",
        f"{role}.ulysses_sequence_parallel_size": f"{role}.megatron.context_parallel_size",
        f"{role}.fsdp_config.ulysses_sequence_parallel_size": (
            f"{role}.megatron.context_parallel_size"
        ),
        f"{role}.fsdp_config.param_offload": f"{role}.megatron.param_offload",
        f"{role}.fsdp_config.mixed_precision.reduce_dtype": f"{role}.fsdp_config.reduce_dtype",
    }
for role in "@actor", "critic":
    ALIASES |= {
        f"{role}.fsdp_config.optimizer_offload": f"{role}.megatron.optimizer_offload",
        **{
            f"{role}.optim.{name}": f"{role}.optim.override_optimizer_config.{name}"
            for name in ("use_precision_aware_optimizer", "exp_avg_dtype", "exp_avg_sq_dtype")
        },
        f"{role}.grad_clip": f"{role}.optim.clip_grad",
        f"{role}.optim.lr_scheduler_type": f"{role}.optim.lr_decay_style",
        f"{role}.optim.warmup_style": f"{role}.optim.lr_decay_style",
    }


@lru_cache(maxsize=4096)
def canonical(key: str) -> str:
    """Return the schema's name for a key that may be written with an alias."""
    for alias, name in ALIASES.items():
        if f"{key}.".startswith(f"{full(alias)}."):
            key = full(name) + key.removeprefix(full(alias))
    return key
