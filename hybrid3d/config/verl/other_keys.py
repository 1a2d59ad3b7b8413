"""How verl's keys that hybrid3d's schema lacks are handled.

A value is accepted silently if it asks for what hybrid3d does anyway. Otherwise it is reported as
having no effect, or rejected as unsupported.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from hybrid3d.config.keys import SECTIONS, matches
from hybrid3d.config.limits import shorten
from hybrid3d.config.schema import Config
from hybrid3d.errors import InputError

OTHER_SECTIONS = "ray_kwargs transfer_queue global_profiler hydra model_engine sandbox_fusion skip"
OTHER_LOGGERS = "clearml", "trackio", "vemlp_wandb", "rl_insight"
OTHER_BACKENDS = "veomni", "torchtitan"


class Row(NamedTuple):
    """A rule for the verl keys that match `patterns`. The first matching rule applies.

    A value in `met` asks for what hybrid3d does anyway, and is accepted silently. Any other value
    is rejected if it turns on the feature named in `unsupported`; if not, it is reported with the
    reason in `no_effect`. A rule without `no_effect` rejects every value but null and those in
    `met`.
    """

    patterns: str  # as for `keys.matches`
    no_effect: str = ""
    met: tuple[Any, ...] = ()  # the values that ask for what hybrid3d does anyway
    unsupported: str = ""
    # Whether a value, null included, leaves the feature off. By default any false value does.
    is_off: Callable[[Config, Any], bool] | None = None


def _is_the_actors_path(config: Config, path: Any) -> bool:
    return not path or path == config.model.path


def _trains_no_whole_module(config: Config, frozen: Any) -> bool:
    is_read = config.lora_spelling == "megatron" and config.model.lora.type == "vlm_lora"
    return frozen is not False or not is_read


def _loads_everything(_: Config, contents: Any) -> bool:
    return not contents or all(part in str(contents) for part in ("model", "optimizer", "extra"))


def _sampling(names: str, *neutral: Any) -> Row:
    """Return a rule that accepts the named sampling parameters only at their `neutral` values."""
    patterns = (f"@rollout.{name} @rollout.val_kwargs.{name}" for name in names.split())
    feature = "sampling parameters other than temperature, top_p, top_k and rollout.stop*"
    return Row(" ".join(patterns), met=neutral, unsupported=feature)


def _in_model_config(names: str) -> str:
    return " ".join(f"*.model.override_config{name}" for name in names.split())


OFF = "it is off"
MACHINERY = "it belongs to verl's own machinery"
OWN_ATTENTION = "hybrid3d has its own attention"
OWN_FILES = "the model's own is used"
DATA_LIMITS = "the limits are those under data"
FUSED_ADAM = "Adam is always a fused kernel"
ONE_MOE = "experts run one way"
ONE_CHECKPOINT = "a checkpoint has all of every model"
NOT_ADAMW = "optimizers other than AdamW"
SANDBOX = "a built-in sandbox; call yours from a tool or a reward function"

ROWS = [
    Row("*._target_", MACHINERY),
    # Sampling.
    _sampling("repetition_penalty length_penalty typical_p best_of num_beams", 1),
    _sampling("presence_penalty frequency_penalty min_p logit_bias logit_bias.*", 0),
    _sampling("min_tokens min_new_tokens no_repeat_ngram_size over_sample_rate", 0),
    _sampling("use_beam_search early_stopping include_stop_str_in_output", False),
    _sampling("stop stop_token_ids bad_words allowed_token_ids", [], ""),
    Row(
        "@rollout*.skip_special_tokens @rollout*.spaces_between_special_tokens",
        "vLLM returns token ids, not text",
        met=(True,),
    ),
    _sampling("thinking_token_budget structured_outputs structured_outputs.*"),
    _sampling("repetition_detection repetition_detection.*"),
    Row(
        "@rollout.do_sample",
        "training always samples",
        met=(True,),
        unsupported="training on greedy responses",
        is_off=lambda _, value: value is not False,
    ),
    # The model and its tokenizer.
    Row("*.attn_implementation", OWN_ATTENTION),
    Row(_in_model_config("*.model_config *.moe_config *.use_cache *.output_*s"), OFF),
    Row(
        _in_model_config(".*dropout .*pdrop .*.freeze_moe_router"),
        OFF,
        unsupported="dropout or a frozen router",
        is_off=lambda _, value: not value,
    ),
    Row(
        "reward.*.override_config.* @ref.model.override_config.*",
        OFF,
        unsupported="overriding this model's config.json",
        is_off=lambda *_: False,
    ),
    Row("*.attention_backend", OWN_ATTENTION),
    Row(
        "@ref.model.path",
        OWN_FILES,
        unsupported="a reference other than the actor as loaded",
        is_off=_is_the_actors_path,
    ),
    Row("reward.*.tokenizer_path", OWN_FILES, unsupported="a tokenizer other than the model's"),
    Row(
        "*.model.tokenizer_path data.tokenizer",
        OWN_FILES,
        unsupported="a tokenizer other than the actor's",
        is_off=_is_the_actors_path,
    ),
    Row("*.input_tokenizer", "the reward model always uses its own chat template"),
    Row("*.load_weight", "weights are always loaded", met=(True,)),
    Row("*.moe_router_dtype", ONE_MOE, met=("fp32",)),
    Row("*.moe_grouped_gemm", ONE_MOE, met=(True,)),
    Row("*.moe_enable_deepep *.moe_token_dispatcher_type *.moe_shared_expert_overlap", ONE_MOE),
    # Features that hybrid3d lacks, each before the keys that tune it.
    Row("*.lora_rank *.lora.rank *.lora_adapter_path", OFF, unsupported="LoRA but in the actor"),
    Row("@model.lora.dropout", OFF, unsupported="dropout"),
    Row("@model.lora.lora_B_init_method", met=("zero",), unsupported="a B that starts above 0"),
    Row("@model.lora.merge", "vLLM applies the adapters beside the base", met=(False,)),
    Row("@model.lora.dtype", "model.dtype is for all"),
    Row(
        "@model.lora.freeze_*",
        "only lora.type=vlm_lora reads it",
        met=(True,),
        unsupported="training whole modules beside the adapters; model.lora_rank can adapt a tower",
        is_off=_trains_no_whole_module,
    ),
    Row("critic.model.lora.freeze_*", OFF, met=(True,)),
    Row("*.model.modules_to_save", OFF, unsupported="training whole modules beside the adapters"),
    Row("*.lora_* *.lora.* *.target_modules *.exclude_modules", OFF),
    Row(
        "distillation.nnodes distillation.n_gpus_per_node distillation.*.num_replicas "
        "distillation.teacher_models.*.inference distillation.teacher_models.*.inference.*",
        "teachers take turns on the job's GPUs, laid out by distillation.teacher",
    ),
    *(
        Row(f"data.{kind}_key", met=(f"{kind}s",), unsupported=f"prompts with {kind}s")
        for kind in ("video", "audio")
    ),
    Row("data.image_patch_size", "the model's own processor gives the size of a patch"),
    Row("@rollout.limit_images", "only the limits on tokens limit the images"),
    Row("data.return_multi_modal_inputs", "each rank makes its own images' pixels", met=(True,)),
    Row(
        "@ref*.freeze_vision_tower reward.*.freeze_vision_tower distillation.*.freeze_vision_tower",
        "that model is not trained",
        met=(True,),
    ),
    Row(
        "*.freeze_vision_tower",
        "the key of that name directly under the actor or the critic decides",
        unsupported="this place for the key; set it directly under the actor or the critic",
    ),
    Row(
        "data.custom_cls.*",
        OFF,
        unsupported="data set classes; docs/data.md has three lines that save one's rows as a file",
    ),
    Row("data.sampler.* trainer.v1.sampler.custom_sampler.*", OFF, unsupported="custom samplers"),
    Row("*.model.mtp.enable_train", OFF, unsupported="training multi-token prediction"),
    Row("*.mtp *.mtp.* *.mtp_num_layers", "prediction layers are not loaded, and draft no tokens"),
    Row("@rollout.quantization*", "vLLM generates from the trainer's own weights"),
    Row("*.model.target_parameters", OFF, unsupported="LoRA but in the actor"),
    Row("*.model.hf_config_path", OFF, unsupported="another config.json; use override_config"),
    Row(
        "reward.reward_manager.module.path *.reward_loop_module_path",
        OFF,
        unsupported="reward manager classes; name a reward function, which may take a whole batch",
    ),
    Row(
        "@rollout.agent.agent_loop_manager_class @rollout.agent.custom_async_server.* "
        "trainer.checkpoint_callback_class",
        OFF,
        unsupported="classes that replace verl's machinery",
    ),
    Row("*.router_replay.re*_file", OFF, unsupported="routing that is kept in files"),
    Row("*.router_replay.mode", "only the actor replays its routing", met=("disabled",)),
    Row("@actor.policy_loss.*_cov_* *.ppo_kl_coef *.dro_beta", "its loss is not in use"),
    Row("*.use_rollout_log_probs", OFF, unsupported="this spelling of bypass_mode"),
    Row(
        "*.moe_aux_loss_coeff *.moe_z_loss_coeff *.moe_router_bias_update_rate",
        OFF,
        unsupported="balancing the experts' load",
    ),
    Row("*.moe_router_load_balancing_type", "no loss balances the experts", met=("none",)),
    Row("algorithm.use_pf_ppo", OFF, unsupported="PF-PPO"),
    Row("algorithm.pf_ppo.*", OFF),
    Row("trainer.v1.separate_async.*", OFF),
    Row(
        "@actor.tis_imp_ratio_cap",
        OFF,
        met=(-1,),
        unsupported="this spelling of algorithm.rollout_correction.rollout_is=token",
    ),
    Row("*.use_dist_checkpointing", OFF, unsupported="Megatron checkpoints as initial weights"),
    Row("*.dist_checkpointing_p*", OFF),
    Row(
        "@rollout.multi_turn.enable",
        "as in verl, agent.default_agent_loop and the agent_name column choose the loop",
        met=(False,),
    ),
    Row(
        "@rollout.multi_turn.interaction_config_path",
        OFF,
        unsupported="verl's interactions; write an agent loop in their place",
    ),
    Row("@rollout.multi_turn.*", "no agent loop reads it"),
    Row("sandbox_fusion.url *.sandbox_fusion.url", OFF, unsupported=SANDBOX),
    Row("sandbox_fusion.* *.sandbox_fusion.*", OFF),
    Row(
        "@rollout.skip_rollout skip.*.enable *.model.external_lib",
        OFF,
        unsupported="replaying dumps, or plug-ins",
    ),
    Row("@rollout.skip_tokenizer_init", "vLLM takes and returns token ids", met=(True,)),
    Row("@rollout.skip_* skip.*", OFF),
    Row("*.qat.enable", OFF, unsupported="quantization-aware training"),
    Row("*.qat.*", OFF),
    # The optimizer and its schedule.
    Row("*.optim.optimizer", met=("adam", "adamw", "AdamW"), unsupported=NOT_ADAMW),
    Row("*.optim.optimizer_impl", FUSED_ADAM, met=("torch.optim",), unsupported=NOT_ADAMW),
    Row("*.override_optimizer_config.fused", FUSED_ADAM, met=(True,)),
    Row("*.override_optimizer_config.foreach", FUSED_ADAM),
    Row(
        "*.override_optimizer_config.*offload* *.overlap_cpu_optimizer_d2h_h2d",
        "Adam on the host always overlaps its copies, and uses torch's kernel",
        met=(True,),
    ),
    Row("*.optim.muon_* *.optim.use_layer_wise_*", "the optimizer is AdamW"),
    Row(
        "*.main_grads_dtype *.main_params_dtype",
        "gradients and master weights are fp32",
        met=("fp32",),
    ),
    Row("*.optim.weight_decay_incr_style", met=("constant",), unsupported="a growing weight decay"),
    Row("*.optim.lr_wsd_*", "the schedule is not WSD"),
    Row("*.use_checkpoint_opt_param_scheduler", "the config sets the schedule", met=(False,)),
    Row("*.optim.num_cycles", met=(0.5,), unsupported="a cosine of several cycles"),
    Row(
        "*.optim.zero_indexed_step",
        "the schedule counts from 0",
        met=(True,),
        unsupported="a schedule from step 1",
        is_off=lambda _, value: value is not False,
    ),
    Row("*.optim.total_training_steps", "the schedule's length is optim.lr_decay_steps"),
    Row(
        "*.use_distributed_optimizer",
        "the optimizer's state is always split over DP ranks",
        met=(True,),
    ),
    Row("*.grad_offload", "gradients exist only during an update", met=(True,)),
    # FSDP and Megatron.
    Row("*.use_megatron_fsdp", "actor_rollout_ref.strategy=fsdp2 shards the weights", met=(False,)),
    Row("*.dynamic_context_parallel *.max_seqlen_per_dp_cp_rank", "CP has one size", met=(False,)),
    Row("*.override_*_config.fp8*", "actor_rollout_ref.model.fp8 turns FP8 on"),
    Row("model_engine *.model_engine", "actor_rollout_ref.strategy chooses Megatron or FSDP"),
    Row(
        " ".join(f"*.{name}.*" for name in OTHER_BACKENDS),
        "it belongs to another backend than FSDP and Megatron",
    ),
    Row(
        "*.fsdp_config.model_dtype",
        "trained shards are fp32, and frozen ones have the model's dtype",
    ),
    Row(
        "*.fsdp_config.wrap_policy.* *.fsdp_config.use_orig_params",
        "FSDP2 wraps each layer, one way",
    ),
    Row(
        "*.fsdp_config.strategy *.entropy_from_logits_with_chunking",
        "the key of that name directly under the model's section decides",
    ),
    Row("*.full_determinism", "kernels are not made deterministic"),
    Row("@ref.*.optimizer_offload reward.*.optimizer_offload", "that model has no optimizer"),
    Row("*.mixed_precision.buffer_dtype", "buffers are fp32"),
    Row(
        "*.fsdp_config.dtype *.mixed_precision.param_dtype *.megatron.dtype",
        "model.dtype is for all",
    ),
    Row(
        "*.ulysses_sequence_parallel_size *.context_parallel_size",
        "each model's megatron.context_parallel_size decides",
    ),
    Row("*.override_transformer_config.sequence_parallel", "megatron.sequence_parallel decides"),
    Row("*.override_transformer_config.recompute_*", "whole layers are recomputed, one at a time"),
    # Batches.
    Row("*.use_remove_padding", "sequences are always packed", met=(True,)),
    Row("data.pad_mode", "sequences are always packed", met=("no_padding",)),
    Row("trainer.balance_batch", "DP ranks are always balanced", met=(True,)),
    Row("@actor.calculate_entropy", "the entropy is always computed", met=(True,)),
    Row("@actor.calculate_sum_pi_squared", "the estimator decides", met=(True, False)),
    Row("*.rollout_n", "actor_rollout_ref.rollout.n decides"),
    Row("*.ppo_infer_*", "the log_prob_* and forward_* keys size those passes"),
    Row("data.tool_config_path data.function_tool_path", "rollout.multi_turn names the tools"),
    Row("critic.model.custom_chat_template", "the critic reads the actor's token ids"),
    Row("critic.nccl_timeout", "actor_rollout_ref.nccl_timeout is for all models"),
    Row(
        "*.max_inflight_gen_batches *.sync_refill_failed_groups", "DAPO's filter refills in rounds"
    ),
    Row("@actor.use_prefix_grouper", "model.share_prompts does this"),
    Row("*.data_loader_seed", "data.seed orders the mini-batches"),
    Row("*.megatron.seed *.fsdp_config.seed data.validation_shuffle", "nothing there is random"),
    # Generation.
    Row(
        "@rollout.calculate_log_probs", "vLLM's log-probs are always kept and checked", met=(True,)
    ),
    Row("@rollout.free_cache_engine", "training always reuses the KV cache's memory", met=(True,)),
    Row(
        "@rollout.logprobs_mode",
        "log-probs are taken after the temperature, before top-k and top-p",
    ),
    Row("@rollout.cudagraph_capture_sizes", "graphs are captured up to max_num_seqs"),
    Row("@rollout.pipeline_model_parallel_size", "a TP group is a replica"),
    Row("@rollout.moe_tensor_parallel_size", "rollout.expert_parallel_size splits the experts"),
    Row(
        "@rollout.nnodes @rollout.n_gpus_per_node @rollout.disaggregation.* @rollout.standalone_* "
        "reward.reward_model.nnodes reward.reward_model.n_gpus_per_node",
        "all models take turns on the job's GPUs",
    ),
    Row("@rollout.scheduling_policy", "vLLM takes requests in their order", met=("fcfs",)),
    Row("@rollout.prompt_length", DATA_LIMITS),
    Row(
        "@rollout.response_length",
        DATA_LIMITS,
        unsupported="a limit other than data.max_response_length",
        is_off=lambda config, value: value in (None, config.data.max_response_length),
    ),
    Row("@rollout.enable_rollout_routing_replay", "actor.router_replay.mode alone decides"),
    # Checkpoints.
    Row(
        "*.checkpoint.save_contents", "all is saved; `hybrid3d export` makes a Hugging Face folder"
    ),
    Row(
        "*.checkpoint.load_contents",
        ONE_CHECKPOINT,
        unsupported=(
            "resuming from a part of a checkpoint; export it, and name that folder as the model"
        ),
        is_off=_loads_everything,
    ),
    Row(
        "trainer.max_critic_ckpt_to_keep *.checkpoint.* *.dist*_fully_reshardable*", ONE_CHECKPOINT
    ),
    Row("trainer.wandb_proxy", "no proxy is passed to WandB"),
    # Ray, Hydra, and code of verl's that has no counterpart here.
    Row("@hybrid_engine trainer.use_v1", MACHINERY, met=(True,)),
    Row(
        "ray_kwargs.* transfer_queue.* trainer.ray_* trainer.use_legacy_worker_impl hydra.* "
        "@rollout.update_weights_bucket_megabytes *.launch_reward_fn_async "
        "reward.reward_model.rollout.* trainer.del_local_ckpt_after_load trainer.default_hdfs_dir "
        "@rollout.mode @rollout.agent.num_workers @rollout.load_format "
        "data.return_raw_chat data.*num_workers data.filter_overlong_prompts_workers "
        "@rollout.checkpoint_engine.* data.return_full_prompt trainer.esi_redundant_time "
        "trainer.remove_previous_ckpt_in_save *.enable_resource_pool "
        "*.use_shm *.use_reward_loop *.use_mbridge *.vanilla_mbridge "
        "@rollout.trace.* @rollout.prometheus.* @rollout.server.* @rollout.router_config_path "
        "@rollout.moe_load_balance_* @rollout.enable_sleep_mode @rollout.sglang_* *.reward_loop_* "
        "@rollout.checkpoint_manager_class data.return_raw_input_ids "
        "reward.reward_manager.source reward.reward_manager.module.* "
        "*.forward_only critic.model.trust_remote_code",
        MACHINERY,
    ),
    Row(
        "*.entropy_checkpointing *.layered_summon *.use_liger *.use_torch_compile "
        "*.use_fused_kernels @rollout.multi_stage_wake_up "
        "*.override_transformer_config.*_fusion* *.override_transformer_config.use_fused_* "
        "*.tp_comm_overlap *.cp_comm_type *.moe_flex_dispatcher_backend "
        "@rollout.engine_kwargs.sglang.* @rollout.engine_kwargs.trtllm.* "
        "*.use_cpu_initialization *.attention_softmax_in_fp32 *.sum_pi_squared_checkpointing "
        "reward.max_rpm reward.max_tpm "
        "*.deallocate_pipeline_outputs *.persist_layer_norm *.override_ddp_config.* "
        "*.fused_kernel_options.* *.entropy_from_logits_chunk_size *.pad_to_length* *.tiled_mlp.* "
        "*.fsdp_config.use_no_sync_* *.fsdp_config.turbo_config.* *.fsdp_config.entropy_* "
        "global_profiler.* *.profiler.* *.profile.* *.pad_bshd_* *.*chunked_topk* *.use_flash_attn",
        "it tunes code that hybrid3d does not run",
    ),
]


def find_row(key: str) -> Row | None:
    """Return the first rule that matches a key, or None if the key is not one of verl's."""
    if key.partition(".")[0] not in (*Config.model_fields, *OTHER_SECTIONS.split()):
        return None
    return next((row for row in ROWS if matches(key, row.patterns)), None)


def why_no_effect(key: str, value: Any) -> str | None:
    """Return the reason why a key outside the schema has no effect, or None if it is unknown.

    The reason is "" if the value asks for what hybrid3d does anyway. An unsupported value raises an
    InputError, except under rules with `is_off`, which `check_against_config` applies later.
    """
    if key in SECTIONS:
        got = shorten(repr(value))
        raise InputError(f"{key} is a section and takes no value of its own (got {got})")
    if not (row := find_row(key)):
        return None
    if value in row.met:
        return ""
    turns_on = bool(value) if row.no_effect else value is not None
    if row.unsupported and not row.is_off and turns_on:
        raise _unsupported(key, value, row)
    return row.no_effect


def check_against_config(key: str, value: Any, config: Config) -> None:
    """Raise an InputError if a verl key outside the schema turns on an unsupported feature.

    This covers the rules with an `is_off` function, which may need the finished config.
    """
    if (row := find_row(key)) and row.is_off and not row.is_off(config, value):
        raise _unsupported(key, value, row)


def _unsupported(key: str, value: Any, row: Row) -> InputError:
    setting = f"{shorten(key)}={shorten(value)}"
    return InputError(f"{setting}: hybrid3d does not support {row.unsupported}")
