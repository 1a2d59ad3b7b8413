"""Keys of the schema that have no effect under some settings, and settings worth a warning."""

from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any

from hybrid3d.config.algorithms import FIXED_AGGREGATION, GROUP_ESTIMATORS, GRPO
from hybrid3d.config.copies import Rule
from hybrid3d.config.defaults import is_left_out, micro_batch_sizes, recomputes
from hybrid3d.config.environments import FILE_PREFIX
from hybrid3d.config.keys import KEYS, ROLE_KEYS, full, matches
from hybrid3d.config.programs import LOOP_KEYS, Program
from hybrid3d.config.schema import REASONING_GYM, Config

SCALED = "seq-mean-token-sum-norm"  # the only aggregation that reads loss_scale_factor
MEGATRON = "the strategy is megatron"
RECOMPUTING = "only `full` acts, unless enable_gradient_checkpointing is false"

# Patterns of keys, the condition under which they have no effect, and the reason to report.
INACTIVE: list[tuple[str, Rule, str]] = [
    (
        "algorithm.adv_estimator algorithm.gamma algorithm.lam algorithm.*kl* algorithm.norm_* "
        "@actor.*kl_loss* @actor.entropy_coeff @actor.policy_loss.* @actor.clip_ratio "
        "@actor.clip_ratio_low @actor.clip_ratio_high *.distillation_loss_coef",
        lambda c: not c.uses_rewards,
        "use_task_rewards is off, so distillation is the only loss",
    ),
    ("@ref.*", lambda c: not c.needs_reference, "no KL term needs a reference model"),
    ("@ref.*", lambda c: bool(c.lora_spelling), "the reference is the actor as its adapters began"),
    (
        "@model.lora_* @model.*_modules @model.target_parameters",
        lambda c: not c.lora_spelling,
        "LoRA is off",
    ),
    ("@model.lora.*", lambda c: c.lora_spelling != "megatron", "model.lora.rank is not in use"),
    (
        "@model.lora_* @model.target_* @model.exclude_modules",
        lambda c: c.lora_spelling == "megatron",
        "model.lora_rank is not in use",
    ),
    (
        "@model.lora_alpha @model.lora.alpha @model.*_modules @model.target_parameters "
        "@model.lora.type *_init_method",
        lambda c: bool(c.model.lora_adapter_path or c.model.lora.adapter_path),
        "the adapters' folder decides",
    ),
    (
        "@rollout.data_parallel_size",
        lambda c: (
            c.rollout.data_parallel_size > 1
            and c.rollout.expert_parallel_size <= c.rollout.tensor_model_parallel_size
        ),
        "replicas share experts only if expert_parallel_size is this times their TP",
    ),
    ("distillation.*", lambda c: not c.distillation.enabled, "distillation is not enabled"),
    (
        "distillation.*.topk distillation.*.log_prob_min_clamp",
        lambda c: not c.distillation.top_k,
        "loss_mode is not forward_kl_topk",
    ),
    (
        "distillation.*.clip_ratio*",
        lambda c: not c.distillation.distillation_loss.use_policy_gradient,
        "use_policy_gradient is off",
    ),
    (
        "distillation.teacher_key distillation.teacher_models.*.key",
        lambda c: len(c.distillation.teachers) == 1,
        "the only teacher gets all rows",
    ),
    ("dpo.simpo_gamma", lambda c: c.dpo.loss_type != "simpo", "dpo.loss_type is not simpo"),
    ("@actor.kl_loss_*", lambda c: not c.actor.use_kl_loss, "use_kl_loss is off"),
    (
        "algorithm.kl_ctrl.* algorithm.kl_penalty",
        lambda c: not c.algorithm.use_kl_in_reward,
        "use_kl_in_reward is off",
    ),
    (
        "algorithm.kl_ctrl.target_kl algorithm.kl_ctrl.horizon",
        lambda c: c.algorithm.kl_ctrl.type == "fixed",
        "the KL controller is fixed",
    ),
    (
        "@rollout.multi_turn.* @rollout.agent.timeout @rollout.agent.on_failure",
        lambda c: not c.rollout.has_agents,
        "there are no tools and no agent",
    ),
    (
        "@rollout.multi_turn.max_parallel_calls @rollout.multi_turn.max_concurrent_calls "
        "@rollout.multi_turn.max_tool_* @rollout.multi_turn.tool_response_* "
        "@rollout.multi_turn.tool_timeout",
        lambda c: (
            not (
                c.rollout.multi_turn.has_tools
                or c.rollout.agent.agent_loop_config_path
                or c.rollout.agent.has_instances
            )
        ),
        "hybrid3d runs no tools; an agent function runs its own",
    ),
    (
        "@rollout.agent.function_workers",
        lambda c: not c.rollout.agent.function,
        "there is no agent.function",
    ),
    (
        "@rollout.agent.default_agent_loop",
        lambda c: bool(c.rollout.agent.function),
        "agent.function is the default loop",
    ),
    (
        "@rollout.agent.default_agent_loop",
        lambda c: c.rollout.agent.environment not in (None, REASONING_GYM),
        "agent.environment is the default loop",
    ),
    (
        "@rollout.agent.environment_kwargs*",
        lambda c: not c.rollout.agent.environment,
        "agent.environment is not set",
    ),
    (
        "@rollout.agent.max_environments @rollout.agent.close_timeout",
        lambda c: not c.rollout.agent.has_instances,
        "no environment has a state for each episode",
    ),
    (
        "@rollout.agent.*_tasks",
        lambda c: (
            not any(name.startswith(FILE_PREFIX) for name in c.data.train_files + c.data.val_files)
        ),
        "no environment generates rows",
    ),
    ("critic.* trainer.critic_warmup", lambda c: not c.critic.enable, "there is no critic"),
    ("reward.reward_model.*", lambda c: not c.reward.reward_model.enable, "it is not enabled"),
    (
        "reward.custom_reward_function.*",
        lambda c: not (c.reward.custom_reward_function.path and c.needs_rule_reward),
        "no custom reward function is called",
    ),
    (
        "reward.functions.* reward.max_concurrent",
        lambda c: not c.needs_rule_reward,
        "no reward function is called",
    ),
    (
        "reward.reward_kwargs.*",
        lambda c: not c.reward.reward_kwargs.overlong_buffer_cfg.enable,
        "the overlong penalty is off",
    ),
    (
        "algorithm.filter_groups.* data.gen_batch_size",
        lambda c: not c.algorithm.filter_groups.enable,
        "group filtering is off",
    ),
    (
        "algorithm.rollout_correction.rollout_is_*",
        lambda c: not c.algorithm.rollout_correction.rollout_is,
        "rollout_is is not set",
    ),
    (
        "algorithm.rollout_correction.rollout_is*",
        lambda c: not c.algorithm.rollout_correction.weights_the_loss,
        "in bypass mode, PPO's ratio does the correcting",
    ),
    (
        "*.rollout_rs_threshold",
        lambda c: not c.algorithm.rollout_correction.rollout_rs,
        "rollout_rs is not set",
    ),
    (
        "*.rollout_correction.loss_type",
        lambda c: not c.algorithm.rollout_correction.bypass_mode,
        "bypass_mode is off",
    ),
    (
        "@actor.policy_loss.* @actor.clip_ratio* @actor.tau_*",
        lambda c: c.policy_loss == "gpg" != c.actor.policy_loss.loss_mode,
        "loss_type is reinforce",
    ),
    (
        "@actor.tau_*",
        lambda c: c.policy_loss.isidentifier() and c.policy_loss != "sapo",
        "the loss is not sapo",
    ),
    ("@actor.clip_ratio*", lambda c: c.policy_loss in ("sapo", "gpg"), "this loss does not clip"),
    (
        "algorithm.gdpo_*",
        lambda c: _estimator_is_not(c, "gdpo"),
        "the advantage estimator does not use it",
    ),
    (
        "trainer.v1.colocate_async.* trainer.v1.sampler.*",
        lambda c: not c.partial_rollouts,
        "trainer.v1.trainer_mode is sync",
    ),
    (
        "data.gen_batch_size",
        lambda c: c.partial_rollouts,
        "num_warmup_batches says how many prompts are in flight",
    ),
    (
        "trainer.v1.sampler.max_off_policy_strategy",
        lambda c: c.trainer.v1.sampler.max_off_policy_threshold is None,
        "max_off_policy_threshold is null",
    ),
    (
        "algorithm.lam",
        lambda c: _estimator_is_not(c, "gae"),
        "the advantage estimator does not use it",
    ),
    (
        "algorithm.gamma",
        lambda c: _estimator_is_not(c, "gae", "reinforce_plus_plus"),
        "the advantage estimator does not use it",
    ),
    (
        "algorithm.norm_adv_by_std_in_grpo",
        lambda c: _estimator_is_not(c, *GRPO, "gdpo"),
        "the advantage estimator does not use it",
    ),
    (
        "@actor.clip_ratio_c",
        lambda c: c.actor.policy_loss.loss_mode in ("gspo", "cispo", "geo_mean"),
        "this loss has no dual clip",
    ),
    (
        "@actor.loss_agg_mode @actor.loss_scale_factor",
        lambda c: (
            c.policy_loss in FIXED_AGGREGATION
            and not (c.actor.use_kl_loss or c.actor.entropy_coeff or c.critic.enable)
        ),
        "the policy loss has its own aggregation, and there is no other term",
    ),
    (
        "@actor.loss_scale_factor",
        lambda c: c.actor.loss_agg_mode != SCALED and not _critic_takes_the_actors_scale(c),
        "loss_agg_mode does not use it",
    ),
    (
        "critic.loss_scale_factor",
        lambda c: c.critic.loss_agg_mode != SCALED,
        "loss_agg_mode does not use it",
    ),
    (
        "@actor.*.recompute_granularity",
        lambda c: not (recomputes(c.actor) and c.model.enable_gradient_checkpointing),
        RECOMPUTING,
    ),
    (
        "critic.*.recompute_granularity",
        lambda c: not (recomputes(c.critic) and c.critic.model.enable_gradient_checkpointing),
        RECOMPUTING,
    ),
    (
        "@ref.*.recompute_* reward.*.recompute_* @ref.*.reduce_dtype reward.*.reduce_dtype "
        "distillation.*.recompute_* distillation.*.reduce_dtype",
        lambda _: True,
        "that model is not trained",
    ),
    (
        "@actor.megatron.param_offload",
        lambda c: c.actor.strategy == "megatron",
        "vLLM generates from the actor's only copy of the weights",
    ),
    (
        "@rollout.gpu_memory_utilization",
        lambda c: bool(c.rollout.engine_kwargs.vllm.get("kv_cache_memory_bytes")),
        "kv_cache_memory_bytes sets the cache's size",
    ),
    (
        "@actor.clip_ratio",
        lambda c: {"clip_ratio_low", "clip_ratio_high"} <= c.actor.model_fields_set,
        "clip_ratio_low and clip_ratio_high are set",
    ),
    (
        "@rollout.val_kwargs.do_sample @rollout.val_kwargs.top_*",
        lambda c: c.rollout.val_kwargs.do_sample and not c.rollout.val_kwargs.temperature,
        "val_kwargs.temperature is 0, which is greedy",
    ),
    (
        "@model.enable_activation_offload",
        lambda c: c.actor.strategy == "megatron",
        MEGATRON,
    ),
    ("critic.model.enable_activation_offload", lambda c: c.critic.strategy == "megatron", MEGATRON),
    (
        "trainer.resume_from_path",
        lambda c: c.trainer.resume_mode != "resume_path",
        "trainer.resume_mode is not resume_path",
    ),
    (
        "trainer.device",
        lambda c: c.trainer.device not in ("cuda", "cpu"),
        "it is neither cuda nor cpu, so GPUs are used if there are any",
    ),
    ("data.train_weights", lambda c: len(c.data.train_files) == 1, "there is only one file"),
    ("data.truncation", lambda c: c.data.filter_overlong_prompts, "overlong prompts are dropped"),
    (
        "@rollout.val_kwargs.* data.val_* trainer.log_val_generations trainer.validation_data_dir",
        lambda c: not c.data.val_files,
        "data.val_files is empty",
    ),
    (
        "trainer.test_freq",
        lambda c: not (c.data.val_files or c.has_own_loop),  # which may validate on its own rows
        "data.val_files is empty",
    ),
    (
        "@rollout.val_kwargs.t*",
        lambda c: not c.rollout.val_kwargs.do_sample,
        "validation is greedy",
    ),
]


# Settings that work but are rarely what was meant, and the notice for each.
WARNINGS: list[tuple[Rule, str]] = [
    (
        lambda c: any(
            attrgetter(full(role))(c).strategy in ("fsdp", "fsdp1") for role in ROLE_KEYS.values()
        ),
        "the strategies fsdp and fsdp1 run FSDP2",
    ),
    (
        lambda c: (
            is_left_out(c, full("@strategy"))
            and is_left_out(c, full("@actor.strategy"))
            and _is_written_for_fsdp(c.spelt.values())
        ),
        "actor_rollout_ref.strategy is not set, so Megatron trains where verl would use FSDP, with "
        "the same gradient; add actor_rollout_ref.strategy=fsdp2 for FSDP",
    ),
    (
        lambda c: (
            c.policy_loss == "gspo"
            and (not is_left_out(c, full("@actor.loss_agg_mode")) or _is_verls(c.spelt.values()))
            and c.actor.loss_agg_mode != FIXED_AGGREGATION["gspo"]
        ),
        "gspo's policy loss is aggregated by seq-mean-token-mean, as in its paper; in verl it "
        "follows loss_agg_mode",
    ),
    (
        lambda c: (
            bool((r := c.algorithm.rollout_correction).rollout_is)
            and isinstance(r.rollout_is_threshold, float)
            and r.rollout_is_threshold < 1
        ),
        "algorithm.rollout_correction.rollout_is_threshold is below 1, which caps nearly every "
        "weight; if two bounds were meant, put them in quotes, as YAML reads 0.5_2 as 0.52",
    ),
    (
        lambda c: c.actor.router_replay.mode == "R2",
        "router_replay.mode=R2 runs as R3: all passes replay the experts that generation chose",
    ),
    (
        lambda c: (
            c.algorithm.adv_estimator == "gdpo"
            and (c.algorithm.use_kl_in_reward or c.reward.reward_kwargs.overlong_buffer_cfg.enable)
        ),
        "gdpo learns only from algorithm.gdpo_reward_keys, and not from penalties in the score",
    ),
    (
        lambda c: (
            c.rollout.n == 1 and c.algorithm.adv_estimator in GROUP_ESTIMATORS and c.uses_rewards
        ),
        "actor_rollout_ref.rollout.n is 1, so no response has a group to be compared with",
    ),
    (
        lambda c: (
            c.partial_rollouts
            and not ((r := c.algorithm.rollout_correction).rollout_is or r.bypass_mode)
        ),
        "algorithm.rollout_correction.rollout_is is null, so tokens that older weights sampled are "
        "trained on without correction",
    ),
    (
        lambda c: not (c.uses_rewards or c.needs_rule_reward or c.reward.reward_model.enable),
        "no loss and no validation needs rewards, so every score is logged as 0",
    ),
    (
        lambda c: c.critic.enable and _estimator_is_not(c, "gae"),
        "critic.enable is on, but the advantage estimator does not use the critic's values",
    ),
]
# These also hold for `hybrid3d eval` and a user's own loop.
VALIDATION_WARNINGS: list[tuple[Rule, str]] = [
    (
        lambda c: c.model_len_cuts_responses,
        "actor_rollout_ref.rollout.max_model_len is below the prompt and response limits together, "
        "so it cuts the responses to long prompts short",
    ),
    (
        lambda c: c.rollout.prefill_tokens > c.rollout.max_num_batched_tokens,
        "without chunked prefill, actor_rollout_ref.rollout.max_num_batched_tokens is raised to "
        "the longest sequence",
    ),
    (
        lambda c: (
            c.reward.reward_model.enable
            and c.reward.has_own_function
            and is_left_out(c, "reward.reward_model.rule_weight")
        ),
        "the score is the reward model's plus the reward function's, whereas verl would serve the "
        "model as a judge for the function to call; set reward.reward_model.rule_weight to confirm",
    ),
    (
        lambda c: (v := c.rollout.val_kwargs).n > 1 and not (v.do_sample and v.temperature),
        "actor_rollout_ref.rollout.val_kwargs.n is above 1, but validation is greedy, so a "
        "prompt's responses are alike: set val_kwargs.temperature",
    ),
]


def _critic_takes_the_actors_scale(config: Config) -> bool:
    scaled = config.critic.enable and config.critic.loss_agg_mode == SCALED
    return scaled and is_left_out(config, "critic.loss_scale_factor")


def _is_verls(keys: Collection[str]) -> bool:
    """Return whether these keys have one that verl requires, and that hybrid3d does not."""
    return full("@rollout.name") in keys


def _is_written_for_fsdp(keys: Collection[str]) -> bool:
    """Return whether these keys are FSDP's, or are a verl line's and have none of Megatron's."""
    if any("fsdp" in key or "ulysses" in key for key in keys):
        return True
    return _is_verls(keys) and not any("megatron" in key for key in keys)


def _estimator_is_not(config: Config, *names: str) -> bool:
    """Return whether the advantage estimator is a built-in one other than those named."""
    name = config.algorithm.adv_estimator
    return name.isidentifier() and name not in names


def _inactive_in(patterns: str, path: str, rule: Callable[[Any], bool], reason: str) -> None:
    """Register that some keys under the section `path` have no effect when `rule` is true.

    `patterns` are relative to that section, and `rule` is called with the section.
    """
    keys = " ".join(f"{path}.{pattern}" for pattern in patterns.split())
    INACTIVE.append((keys, lambda config: rule(attrgetter(full(path))(config)), reason))


def _by_sequences(path: str, switch: str, prefix: str) -> None:
    """Register that turning `switch` off acts only together with a number of sequences."""

    def has_size(section: Any) -> bool:
        return any(micro_batch_sizes(section, prefix))

    _inactive_in(
        "*max_token_len*", path, lambda s: has_size(s) and not getattr(s, switch), BY_SEQUENCES
    )
    reason = "no micro-batch size is set, so they are sized by tokens"
    _inactive_in(switch, path, lambda s: not (has_size(s) or getattr(s, switch)), reason)


def _overridden_in_vllm(name: str) -> tuple[str, Rule, str]:
    reason = f"engine_kwargs.vllm.{name} wins"
    return f"@rollout.{name}", lambda c: name in c.rollout.engine_kwargs.vllm, reason


INACTIVE += map(
    _overridden_in_vllm, ["enforce_eager", "enable_prefix_caching", "enable_chunked_prefill"]
)
BY_TOKENS, BY_SEQUENCES = "micro-batches are sized by tokens", "use_dynamic_bsz is off"
for role in "@actor", "critic", "reward.reward_model":
    _inactive_in("*micro_batch_size*", role, lambda s: s.use_dynamic_bsz, BY_TOKENS)
    prefix = "" if role.startswith("reward") else "ppo_"
    _by_sequences(role, "use_dynamic_bsz", prefix)
for role in ROLE_KEYS.values():
    _inactive_in("fsdp_config.*", role, lambda s: s.strategy == "megatron", MEGATRON)
    _inactive_in(
        "megatron.virtual_* megatron.*.account_for_*",
        role,
        lambda s: s.megatron.pipeline_model_parallel_size == 1,
        "there is no pipeline",
    )
for role in "@rollout", "@ref", "distillation.teacher":
    _inactive_in("*micro_batch_size*", role, lambda s: s.log_prob_use_dynamic_bsz, BY_TOKENS)
    _by_sequences(role, "log_prob_use_dynamic_bsz", "log_prob_")
for role in "@actor", "critic":
    _inactive_in(
        "megatron.overlap_*", role, lambda s: s.strategy != "megatron", "FSDP always overlaps"
    )
    _inactive_in(
        "optim.override_optimizer_config.exp_*",
        role,
        lambda s: not s.optim.override_optimizer_config.use_precision_aware_optimizer,
        "use_precision_aware_optimizer is off",
    )
    _inactive_in(
        "optim.*.optimizer_offload_fraction",
        role,
        lambda s: not s.optim.override_optimizer_config.optimizer_cpu_offload,
        "optimizer_cpu_offload is off",
    )
    _inactive_in(
        "optim.min_lr*", role, lambda s: s.optim.lr_decay_style == "constant", "nothing decays"
    )
    _inactive_in(
        "optim.min_lr", role, lambda s: s.optim.min_lr_ratio is not None, "min_lr_ratio is set"
    )
    _inactive_in(
        "optim.lr_warmup_init",
        role,
        lambda s: s.optim.lr_warmup_steps <= 0 and not s.optim.lr_warmup_steps_ratio,
        "there is no warm-up",
    )
    _inactive_in(
        "optim.lr_decay_steps",
        role,
        lambda s: (
            s.optim.lr_decay_style == "constant"
            and (s.optim.lr_warmup_steps > 0 or not s.optim.lr_warmup_steps_ratio)
        ),
        "nothing decays",
    )
    _inactive_in(
        "optim.lr_warmup_steps_ratio",
        role,
        lambda s: s.optim.lr_warmup_steps > 0,
        "lr_warmup_steps is set",
    )


def why_inactive(key: str, config: Config, program: Program) -> str:
    """Return why a key of the schema has no effect, or "" if it acts or has its default."""
    if key in KEYS and attrgetter(key)(config) == KEYS[key].default:
        return ""
    reasons = (why for patterns, rule, why in INACTIVE if matches(key, patterns) and rule(config))
    reason = program.why_unused(key) or next(reasons, "")
    if not reason and program.has_own_loop and matches(key, LOOP_KEYS):
        return "unless your program calls hybrid3d.run"
    return reason
