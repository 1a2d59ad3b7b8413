"""Tables of keys that do not act: always met, refused, or reported. Patterns are `spellings`'."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from hybrid3d.config.schema import Config
from hybrid3d.config.spellings import ROLE_KEYS, Rule, full, recomputes

# verl's top-level sections that hybrid3d has no use for, and its loggers.
OTHER_SECTIONS = "ray_kwargs", "transfer_queue", "global_profiler", "hydra", "model_engine"
LOGGERS = "console", "tensorboard", "wandb", "file"  # the last is metrics.jsonl
OTHER_LOGGERS = "mlflow", "swanlab", "clearml", "trackio", "vemlp_wandb"

# vLLM's and transformers' sampling parameters that hybrid3d lacks, and the values that are neutral.
NEUTRAL_SAMPLING: dict[str, tuple[Any, ...]] = {
    "repetition_penalty length_penalty typical_p best_of num_beams": (1,),
    "presence_penalty frequency_penalty min_p min_tokens min_new_tokens no_repeat_ngram_size "
    "over_sample_rate logit_bias logit_bias.*": (0,),
    "use_beam_search early_stopping include_stop_str_in_output": (False,),
    "stop stop_token_ids bad_words allowed_token_ids": ([], ""),
    "skip_special_tokens spaces_between_special_tokens": (True,),
    "thinking_token_budget structured_outputs structured_outputs.* repetition_detection "
    "repetition_detection.*": (),
}
SAMPLING_KEYS = {
    " ".join(
        f"@rollout.{under}{name}" for name in names.split() for under in ("", "val_kwargs.")
    ): neutral
    for names, neutral in NEUTRAL_SAMPLING.items()
}

# Keys outside the schema that ask for what hybrid3d does anyway, with one of these values.
ALWAYS: dict[str, tuple[Any, ...]] = {
    "*.use_remove_padding": (True,),
    "*.use_distributed_optimizer": (True,),
    "*.grad_offload": (True,),
    "@rollout.calculate_log_probs @rollout.free_cache_engine @rollout.do_sample": (True,),
    "@hybrid_engine trainer.balance_batch": (True,),
    "*.optim.optimizer": ("adam", "AdamW"),
    "*.optim.optimizer_impl": ("torch.optim",),
    "*.optim.zero_indexed_step *.override_optimizer_config.fused": (True,),
    "*.optim.num_cycles": (0.5,),
    "@actor.tis_imp_ratio_cap": (-1,),
    "*.moe_router_dtype": ("fp32",),
    "*.moe_grouped_gemm *.load_weight @actor.calculate_entropy": (True,),
    "@rollout.agent.default_agent_loop": ("single_turn_agent",),
}

# Keys outside the schema that would change what is trained: refused unless off, null or empty.
REFUSED = {
    "*.lora_rank *.lora.rank *.lora_adapter_path": "LoRA",
    "data.image_key data.video_key": "images and video",
    "data.custom_cls.* data.sampler.*": "custom data set and sampler classes",
    "algorithm.use_pf_ppo": "PF-PPO",
    "algorithm.rollout_correction.rollout_rs": "rejection sampling",
    "algorithm.rollout_correction.bypass_mode": "bypass mode",
    "*.use_dist_checkpointing": "Megatron checkpoints as initial weights",
    "@rollout.multi_turn.enable @rollout.multi_turn.tool_config_path": "tools",
    "@rollout.agent.default_agent_loop *.sandbox_fusion.url": "tools or a sandbox",
    "@actor.tis_imp_ratio_cap": "this spelling of algorithm.rollout_correction.rollout_is=token",
    "*.optim.num_cycles": "a cosine of several cycles",
    "@rollout.skip_rollout *.model.external_lib": "replaying dumps, or plug-ins",
    "*.optim.optimizer *.optim.optimizer_impl": "optimizers other than AdamW",
    "reward.*.tokenizer_path": "a tokenizer other than the model's",
    "*.qat.enable": "quantization-aware training",
}


def _is_the_actors(config: Config, path: Any) -> bool:
    return not path or path == config.model.path


# Likewise, but refused unless their value, which may be null, passes. The first match decides.
ONLY_IF: dict[str, tuple[Callable[[Config, Any], bool], str]] = {
    "*.attn_implementation *.model_config *.moe_config "
    "*.override_config.use_cache *.override_config.output_*": (lambda *_: True, ""),
    "*.override_config.*dropout *.override_config.*pdrop *.override_config.*.freeze_moe_router": (
        lambda _, value: not value,
        "dropout or a frozen router",
    ),
    "*.model.override_config.*": (lambda *_: False, "overriding the model's config.json"),
    "@rollout.do_sample": (lambda _, value: value is not False, "training on greedy responses"),
    "*.optim.zero_indexed_step": (lambda _, value: value is not False, "a schedule from step 1"),
    "@ref.model.path": (_is_the_actors, "a reference other than the actor as loaded"),
    "*.model.tokenizer_path data.tokenizer": (_is_the_actors, "a tokenizer other than the actor's"),
    "@rollout.response_length": (
        lambda config, value: value in (None, config.data.max_response_length),
        "a limit other than data.max_response_length",
    ),
    "*.checkpoint.load_contents": (
        lambda _, value: not value or all(x in str(value) for x in ("model", "optimizer", "extra")),
        "resuming from a part of a checkpoint; export it, and name that folder as the model",
    ),
}

# Keys outside the schema that leave the result as it is: reported, with the reason.
NO_EFFECT = {
    "*.fsdp_config.model_dtype": "trained shards are fp32, and frozen ones have the model's dtype",
    "*.fsdp_config.wrap_policy.* *.fsdp_config.use_orig_params": "FSDP2 wraps each layer, one way",
    "*.fsdp_config.strategy *.fsdp_config.entropy_from_logits_with_chunking": (
        "the key of that name outside fsdp_config decides"
    ),
    "*.fsdp_config.full_determinism": "kernels are not made deterministic",
    "*.mixed_precision.buffer_dtype": "buffers are fp32",
    "*.fsdp_config.optimizer_offload": "that model has no optimizer",
    "*.moe_router_dtype *.moe_grouped_gemm *.moe_enable_deepep "
    "*.moe_token_dispatcher_type *.moe_shared_expert_overlap": "experts run one way",
    "@rollout.do_sample": "training always samples",
    "*.load_weight": "weights are always loaded",
    "@actor.calculate_entropy": "the entropy is always computed",
    "@rollout.logprobs_mode": "log-probs are taken after the temperature, before top-k and top-p",
    "@actor.use_prefix_grouper": "model.share_prompts does this",
    "@rollout.cudagraph_capture_sizes": "graphs are captured up to max_num_seqs",
    "*.data_loader_seed": "data.seed orders the mini-batches",
    "*.optim.total_training_steps": "the schedule's length is optim.lr_decay_steps",
    "*.optim.zero_indexed_step": "the schedule counts from 0",
    "*.optim.optimizer_impl *.override_optimizer_config.fused "
    "*.override_optimizer_config.foreach": "Adam is always a fused kernel",
    "@ref.model.path *.model.tokenizer_path reward.*.tokenizer_path data.tokenizer": "the model's own is used",
    "model_engine": "actor_rollout_ref.strategy chooses",
    "@rollout.skip_* *.model.external_lib *.sandbox_fusion.* @actor.tis_imp_ratio_cap "
    "*.freeze_vision_tower data.return_multi_modal_inputs": "it is off",
    "*.attn_implementation *.attention_backend": "hybrid3d has its own attention",
    "*.override_optimizer_config.*offload* *.overlap_cpu_optimizer_d2h_h2d": "Adam runs on the GPU",
    "@rollout.data_parallel_size @rollout.pipeline_model_parallel_size": "a TP group is a replica",
    "@rollout.prompt_length @rollout.response_length": "the limits are those under data",
    "*.fsdp_config.dtype *.mixed_precision.param_dtype *.megatron.dtype": "model.dtype is for all",
    "*.megatron.seed *.fsdp_config.seed data.validation_shuffle": "nothing there is random",
    "@rollout.enable_rollout_routing_replay": "actor.router_replay.mode alone decides",
    "*.input_tokenizer": "the reward model always uses its own chat template",
    "*.use_remove_padding": "sequences are always packed",
    "*.use_distributed_optimizer": "the optimizer's state is always split over DP ranks",
    "*.grad_offload": "gradients exist only during an update",
    "trainer.balance_batch": "DP ranks are always balanced",
    "@rollout.calculate_log_probs": "vLLM's log-probs are always kept and checked",
    "@rollout.free_cache_engine": "training always reuses the KV cache's memory",
    "*.ulysses_sequence_parallel_size *.context_parallel_size": "sequences are not split",
    "*.override_transformer_config.recompute_*": "whole layers are recomputed, one at a time",
    "*.checkpoint.save_contents": "all is saved; `hybrid3d export` makes a Hugging Face folder",
    "trainer.max_critic_ckpt_to_keep *.checkpoint.*": "a checkpoint has all of every model",
    "*.lora_* *.lora.* *.target_modules data.image_key data.video_key data.custom_cls.* "
    "data.sampler.* algorithm.use_pf_ppo algorithm.pf_ppo.* *.rollout_correction.rollout_rs* "
    "algorithm.rollout_correction.bypass_mode *.use_dist_checkpointing *.dist_checkpointing_path "
    "*.model.override_config.* @rollout.multi_turn.* *.qat.*": "it is off",
    "ray_kwargs.* transfer_queue.* trainer.ray_* trainer.use_legacy_worker_impl hydra.* "
    "@rollout.update_weights_bucket_megabytes *.launch_reward_fn_async "
    "reward.reward_model.rollout.* trainer.del_local_ckpt_after_load trainer.default_hdfs_dir "
    "@hybrid_engine @rollout.mode @rollout.agent.num_workers @rollout.load_format "
    "data.return_raw_chat data.dataloader_num_workers data.filter_overlong_prompts_workers "
    "@rollout.checkpoint_engine.* data.return_full_prompt trainer.esi_redundant_time "
    "trainer.remove_previous_ckpt_in_save *.enable_resource_pool "
    "*.use_shm *.use_reward_loop *.use_mbridge *.vanilla_mbridge *._target_ "
    "*.fsdp_config.forward_only "
    "critic.model.trust_remote_code": "it belongs to verl's own machinery",
    "*.entropy_checkpointing *.layered_summon *.use_liger *.use_torch_compile "
    "*.use_fused_kernels *.override_transformer_config.*_fusion @rollout.multi_stage_wake_up "
    "@rollout.engine_kwargs.sglang.* @rollout.engine_kwargs.trtllm.* "
    "*.deallocate_pipeline_outputs *.persist_layer_norm *.override_ddp_config.* "
    "*.fused_kernel_options.* *.entropy_from_logits_chunk_size *.pad_to_length* *.tiled_mlp.* "
    "*.fsdp_config.use_no_sync_* *.fsdp_config.turbo_config.* *.fsdp_config.entropy_* "
    "global_profiler.* *.profiler.*": "it tunes code that hybrid3d does not run",
}

MEGATRON = "the strategy is megatron"
RECOMPUTING = "only `full` acts, unless enable_gradient_checkpointing is false"

# Keys of the schema that do not act while the rule holds: reported, with the reason.
IDLE: list[tuple[str, Rule, str]] = [
    ("@ref.*", lambda c: not c.needs_reference, "no KL term needs a reference model"),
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
    ("critic.* trainer.critic_warmup", lambda c: not c.critic.enable, "there is no critic"),
    ("reward.reward_model.*", lambda c: not c.reward.reward_model.enable, "it is not enabled"),
    (
        "reward.custom_reward_function.*",
        lambda c: not (c.reward.custom_reward_function.path and c.needs_rule_reward),
        "no custom reward function is called",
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
        "algorithm.rollout_correction.*",
        lambda c: not c.algorithm.rollout_correction.rollout_is,
        "rollout_is is not set",
    ),
    (
        "algorithm.lam",
        lambda c: _built_in_but_not(c, "gae"),
        "the advantage estimator does not use it",
    ),
    (
        "algorithm.gamma",
        lambda c: _built_in_but_not(c, "gae", "reinforce_plus_plus"),
        "the advantage estimator does not use it",
    ),
    (
        "algorithm.norm_adv_by_std_in_grpo",
        lambda c: _built_in_but_not(c, "grpo"),
        "the advantage estimator does not use it",
    ),
    (
        "@actor.clip_ratio_c",
        lambda c: c.actor.policy_loss.loss_mode in ("gspo", "cispo"),
        "this loss has no dual clip",
    ),
    (
        "@actor.loss_agg_mode @actor.loss_scale_factor",
        lambda c: (
            c.actor.policy_loss.loss_mode == "gspo"
            and not (c.actor.use_kl_loss or c.actor.entropy_coeff or c.critic.enable)
        ),
        "gspo has its own aggregation, and the loss has no other term",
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
        "@ref.*.recompute_* reward.*.recompute_* @ref.*.reduce_dtype reward.*.reduce_dtype",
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
    ("data.truncation", lambda c: c.data.filter_overlong_prompts, "overlong prompts are dropped"),
    (
        "@rollout.val_kwargs.* data.val_* trainer.test_freq trainer.log_val_generations "
        "trainer.validation_data_dir",
        lambda c: not c.data.val_files,
        "data.val_files is empty",
    ),
    (
        "@rollout.val_kwargs.t*",
        lambda c: not c.rollout.val_kwargs.do_sample,
        "validation is greedy",
    ),
]


GROUP_ESTIMATORS = "grpo", "rloo", "reinforce_plus_plus_baseline"
# The names in ppo's tables, which a plan must know without importing torch.
BUILT_IN = {
    "algorithm.adv_estimator": ("gae", *GROUP_ESTIMATORS, "reinforce_plus_plus", "remax"),
    "@actor.policy_loss.loss_mode": ("vanilla", "gspo", "cispo"),
}

# Settings that work, and are rarely what was meant.
ODDITIES: list[tuple[Rule, str]] = [
    (
        lambda c: any(
            attrgetter(full(role))(c).strategy in ("fsdp", "fsdp1") for role in ROLE_KEYS.values()
        ),
        "the strategies fsdp and fsdp1 run FSDP2",
    ),
    (
        lambda c: c.rollout.n == 1 and c.algorithm.adv_estimator in GROUP_ESTIMATORS,
        "actor_rollout_ref.rollout.n is 1, so no response has a group to be compared with",
    ),
    (
        lambda c: c.critic.enable and _built_in_but_not(c, "gae"),
        "critic.enable is on, but the advantage estimator does not use the critic's values",
    ),
]


def _built_in_but_not(config: Config, *users: str) -> bool:
    name = config.algorithm.adv_estimator
    return name.isidentifier() and name not in users


def _idle_by_section(patterns: str, path: str, rule: Callable[[Any], bool], reason: str) -> None:
    keys = " ".join(f"{path}.{pattern}" for pattern in patterns.split())
    IDLE.append((keys, lambda config: rule(attrgetter(full(path))(config)), reason))


def _overridden_in_vllm(name: str) -> tuple[str, Rule, str]:
    reason = f"engine_kwargs.vllm.{name} wins"
    return f"@rollout.{name}", lambda c: name in c.rollout.engine_kwargs.vllm, reason


IDLE += map(
    _overridden_in_vllm, ["enforce_eager", "enable_prefix_caching", "enable_chunked_prefill"]
)
BY_TOKENS, BY_SEQUENCES = "micro-batches are sized by tokens", "use_dynamic_bsz is off"
for role in "@actor", "critic", "reward.reward_model":
    _idle_by_section("*micro_batch_size*", role, lambda s: s.use_dynamic_bsz, BY_TOKENS)
    _idle_by_section("*max_token_len*", role, lambda s: not s.use_dynamic_bsz, BY_SEQUENCES)
for role in ROLE_KEYS.values():
    _idle_by_section("fsdp_config.*", role, lambda s: s.strategy == "megatron", MEGATRON)
    _idle_by_section(
        "megatron.virtual_*",
        role,
        lambda s: s.megatron.pipeline_model_parallel_size == 1,
        "there is no pipeline",
    )
for role in "@rollout", "@ref":
    _idle_by_section("*micro_batch_size*", role, lambda s: s.log_prob_use_dynamic_bsz, BY_TOKENS)
    _idle_by_section(
        "*max_token_len*", role, lambda s: not s.log_prob_use_dynamic_bsz, BY_SEQUENCES
    )
for role in "@actor", "critic":
    _idle_by_section(
        "megatron.overlap_*", role, lambda s: s.strategy != "megatron", "FSDP always overlaps"
    )
    _idle_by_section(
        "optim.override_optimizer_config.exp_*",
        role,
        lambda s: not s.optim.override_optimizer_config.use_precision_aware_optimizer,
        "use_precision_aware_optimizer is off",
    )
    _idle_by_section(
        "optim.min_lr*", role, lambda s: s.optim.lr_decay_style == "constant", "nothing decays"
    )
    _idle_by_section(
        "optim.min_lr", role, lambda s: s.optim.min_lr_ratio is not None, "min_lr_ratio is set"
    )
    _idle_by_section(
        "optim.lr_warmup_init",
        role,
        lambda s: s.optim.lr_warmup_steps <= 0 and not s.optim.lr_warmup_steps_ratio,
        "there is no warm-up",
    )
    _idle_by_section(
        "optim.lr_decay_steps",
        role,
        lambda s: (
            s.optim.lr_decay_style == "constant"
            and (s.optim.lr_warmup_steps > 0 or not s.optim.lr_warmup_steps_ratio)
        ),
        "nothing decays",
    )
    _idle_by_section(
        "optim.lr_warmup_steps_ratio",
        role,
        lambda s: s.optim.lr_warmup_steps > 0,
        "lr_warmup_steps is set",
    )
    _idle_by_section(
        "loss_scale_factor",
        role,
        lambda s: s.loss_agg_mode != "seq-mean-token-sum-norm",
        "loss_agg_mode does not use it",
    )
