"""Tables about keys: other spellings, and defaults that follow another key.

In patterns, `*` matches any text, and a leading `@` stands for `actor_rollout_ref.`.
"""

import re
from collections.abc import Callable
from fnmatch import translate
from functools import cache, lru_cache
from typing import Any

from hybrid3d.config.schema import Config, leaves

ACTOR, REF, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "ref", "rollout"))
ROLE_KEYS = {"actor": ACTOR, "ref": REF, "critic": "critic", "reward_model": "reward.reward_model"}
PATH_KEYS = {
    "actor": "actor_rollout_ref.model.path",
    "ref": "actor_rollout_ref.model.path",
    "critic": "critic.model.path",
    "reward_model": "reward.reward_model.model_path",
}


def full(key: str) -> str:
    return key.replace("@", "actor_rollout_ref.")


def matches(key: str, patterns: str) -> bool:
    return bool(_compiled(patterns).match(key))


@cache
def _compiled(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(translate(full(pattern)) for pattern in patterns.split()))


def parents(key: str) -> list[str]:
    """Return the sections that hold a key, outermost first: `a` and `a.b` for `a.b.c`."""
    return [key[: dot.start()] for dot in re.finditer(r"\.", key)]


# Another spelling of a key, or of a whole section, and the schema's own. Each that matches is
# applied, in this order.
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
    "@actor.megatron.seed": "@rollout.seed",
    "@actor.megatron.dtype": "@model.dtype",
    "@actor.fsdp_config.dtype": "@model.dtype",
    "@actor.fsdp_config.mixed_precision.param_dtype": "@model.dtype",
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
        f"{role}.fsdp_config.param_offload": f"{role}.megatron.param_offload",
        f"{role}.fsdp_config.mixed_precision.reduce_dtype": f"{role}.fsdp_config.reduce_dtype",
    }
for role in "@actor", "critic":
    ALIASES |= {
        f"{role}.fsdp_config.optimizer_offload": f"{role}.megatron.optimizer_offload",
        f"{role}.grad_clip": f"{role}.optim.clip_grad",
        f"{role}.optim.lr_scheduler_type": f"{role}.optim.lr_decay_style",
        f"{role}.optim.warmup_style": f"{role}.optim.lr_decay_style",
    }

KEYS = leaves()
SECTIONS = {section for key in KEYS for section in parents(key)}
OPEN_SECTIONS = tuple(f"{key}." for key, field in KEYS.items() if field.default == {})


@lru_cache(maxsize=4096)
def canonical(key: str) -> str:
    for other, own in ALIASES.items():
        if f"{key}.".startswith(f"{full(other)}."):
            key = full(own) + key.removeprefix(full(other))
    return key


# Keys that the planner chooses, on GPUs, when they are left out or given as `auto`.
AUTO = (
    "*.megatron.tensor_* *.megatron.pipeline_* *.megatron.expert_* @rollout.*_parallel_size "
    "*.megatron.*_offload *_max_token_len_per_gpu"
)

Rule = Callable[[Config], Any]

# What a key is when it is left out: another key's value, or a rule and the words for it.
# They are applied in this order.
FOLLOWS: dict[str, str | tuple[str, Rule]] = {
    "@actor.strategy": "@strategy",
    "@ref.strategy": "@actor.strategy",
    "critic.strategy": "@actor.strategy",
    "reward.reward_model.strategy": "@actor.strategy",
    "@ref.fsdp_config.fsdp_size": "@actor.fsdp_config.fsdp_size",
    "@ref.fsdp_config.forward_prefetch": "@actor.fsdp_config.forward_prefetch",
    "critic.model.enable_activation_offload": "@model.enable_activation_offload",
    "data.gen_batch_size": "data.train_batch_size",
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
    "@rollout.max_model_len": (
        "the prompt and response limits together",
        lambda c: c.data.max_prompt_length + c.data.max_response_length,
    ),
    "@rollout.val_kwargs.do_sample": (
        "true if the temperature is above 0",
        lambda c: c.rollout.val_kwargs.temperature > 0,
    ),
    "@rollout.log_prob_use_dynamic_bsz": (
        "true unless a micro-batch size is set and the actor's is false",
        lambda c: _dynamic(c, c.rollout, "log_prob_"),
    ),
    "@ref.log_prob_use_dynamic_bsz": (
        "true unless a micro-batch size is set and the actor's is false",
        lambda c: _dynamic(c, c.actor_rollout_ref.ref, "log_prob_"),
    ),
    "@rollout.log_prob_max_token_len_per_gpu": "@actor.ppo_max_token_len_per_gpu",
    "@ref.log_prob_max_token_len_per_gpu": "@rollout.log_prob_max_token_len_per_gpu",
    "@ref.megatron.tensor_model_parallel_size": "@actor.megatron.tensor_model_parallel_size",
    "@ref.megatron.pipeline_model_parallel_size": "@actor.megatron.pipeline_model_parallel_size",
    "@ref.megatron.expert_model_parallel_size": "@actor.megatron.expert_model_parallel_size",
    "@ref.megatron.expert_tensor_parallel_size": "@actor.megatron.expert_tensor_parallel_size",
    "critic.enable": ("true for `gae`", lambda c: c.algorithm.adv_estimator == "gae"),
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
    "critic.use_dynamic_bsz": (
        "true unless a micro-batch size is set and the actor's is false",
        lambda c: _dynamic(c, c.critic, "ppo_"),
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
        lambda c: float(c.reward.custom_reward_function.path is not None),
    ),
    "reward.reward_model.forward_max_token_len_per_gpu": "critic.forward_max_token_len_per_gpu",
    "reward.reward_model.use_dynamic_bsz": (
        "true unless a micro-batch size is set",
        lambda c: not any(micro_batch_sizes(c.reward.reward_model, "")),
    ),
    "trainer.default_local_dir": (
        "`checkpoints/PROJECT/EXPERIMENT`",
        lambda c: f"checkpoints/{c.trainer.project_name}/{c.trainer.experiment_name}",
    ),
}


def recomputes(section: Any) -> bool:
    return section.megatron.override_transformer_config.recompute_granularity == "full"


def micro_batch_sizes(section: Any, prefix: str) -> tuple[Any, Any]:
    """Per GPU, and summed over DP ranks; either may be None. The keys begin with `prefix`."""
    name = f"{prefix}micro_batch_size"
    return getattr(section, f"{name}_per_gpu"), getattr(section, name)


def _dynamic(config: Config, section: Any, prefix: str) -> bool:
    return config.actor.use_dynamic_bsz or not any(micro_batch_sizes(section, prefix))
