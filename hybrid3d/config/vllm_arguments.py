"""Checks `rollout.engine_kwargs.vllm`, without importing vLLM.

Arguments that hybrid3d sets itself or cannot support are rejected, and those without effect are
reported. The other arguments of vLLM's `EngineArgs` are passed on, and unknown ones are rejected.
"""

from typing import Any

from hybrid3d.config.limits import shorten
from hybrid3d.errors import InputError

SECTION = "actor_rollout_ref.rollout.engine_kwargs.vllm"
MAX_CACHE_BYTES = 2**44

# The switch between training and generation, or the log-prob check, depends on these.
RESERVED = (
    "model dtype load_format worker_cls logprobs_mode "
    "tensor_parallel_size pipeline_parallel_size data_parallel_size "
    "distributed_executor_backend gpu_memory_utilization skip_tokenizer_init "
    "generation_config scheduler_cls enable_expert_parallel "
    "moe_backend enable_return_routed_experts max_num_seqs max_model_len "
    "max_num_batched_tokens max_num_active_seqs async_scheduling_depth enable_extensible_kv_cache"
)

FOR_RECURRENT_LAYERS = "mamba_cache_dtype", "mamba_ssm_cache_dtype", "gdn_prefill_backend"

# Unless they are off, these would make vLLM sample from another distribution than the trainer's.
UNSUPPORTED = {
    "logits_processors masked_token_ids watermark_config enable_trace_replay": (
        "changes to the logits or the samples, which the trainer's log-probs would leave out"
    ),
    "enable_batch_sharded_sampling": "another sampler than its own",
    "use_replayssm": "recurrent states of another size than the planner counts",
    "aux_output_config return_sampling_mask": "outputs besides tokens and their log-probs",
    "model_share_config monokernel": "another form of the weights than the trainer's",
    "enable_prefill_hold enable_fault_tolerance": "vLLM's own coordination of the replicas",
    "speculative_config spec_method spec_model spec_tokens": (
        "speculative decoding in vLLM; rollout.speculative_tokens turns its own drafts on"
    ),
    "diffusion_config": "diffusion decoding",
    "quantization quantization_config": "quantized weights, as vLLM generates from the trainer's",
    "hf_overrides hf_config_path model_class_overrides model_impl runner convert": (
        "another model in vLLM than the one that is trained"
    ),
    "kv_transfer_config kv_offloading_size": "a KV cache that outlives the weights that made it",
    "enable_eplb": "moving experts between ranks while vLLM generates",
    "cpu_offload_gb offload_group_size": "offloading the weights that vLLM shares with the trainer",
}
OFF = {"model_impl": ("auto", "vllm"), "runner": ("auto", "generate"), "convert": ("auto", "none")}

NO_EFFECT = {
    "override_generation_config": (
        "each request has its own sampling parameters, from actor_rollout_ref.rollout"
    ),
    "seed": "each request has its own seed, from actor_rollout_ref.rollout.seed",
    "max_logprobs": "only the sampled token's log-prob is asked for",
    "stream_interval": "responses are not streamed",
    "tokenizer tokenizer_mode tokenizer_revision tokens_only renderer_num_workers "
    "enable_prompt_embeds io_processor_plugin": "vLLM takes and returns token ids",
    "structured_outputs_config reasoning_parser reasoning_parser_plugin reasoning_config": (
        "no request asks for structured output or a thinking budget"
    ),
    "model_weights revision code_revision hf_token download_dir ignore_patterns "
    "safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size "
    "model_loader_extra_config pt_load_map_location max_parallel_loading_workers use_tqdm_on_load "
    "enable_ep_weight_filter allow_deprecated_quantization weight_transfer_config offload_backend "
    "cpu_offload_params offload_num_in_group offload_prefetch_step offload_params "
    "release_weight_page_cache shuffle_safetensors_files": (
        "vLLM loads no weights, but generates from the trainer's"
    ),
    "mm_processor_kwargs": "data.mm_processor_kwargs is for both vLLM and the trainer",
    "limit_mm_per_prompt": "only the limits on tokens limit the images",
    "language_model_only": "actor_rollout_ref.model.load_vision_tower decides",
    "allowed_local_media_path allowed_media_domains "
    "enable_mm_embeds interleave_mm_strings media_io_kwargs "
    "mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb "
    "mm_encoder_only mm_encoder_tp_mode mm_encoder_attn_backend mm_encoder_attn_dtype "
    "mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin "
    "skip_mm_profiling video_pruning_rate mm_tensor_ipc mm_ipc_gpu_memory_gb "
    "disable_chunked_mm_input enable_mm_processor_stats ec_transfer_config ec_events_config "
    "ec_manager_config encoder_cache_size mm_device_do_normalize mm_hasher_algorithm "
    "mm_encoder_fp8_scale_save_every_wrap mm_processor_device mm_shm_cache_buffer_name "
    "video_pruning_method": "hybrid3d reads images and runs the vision tower itself",
    "enable_sleep_mode sleep_mode_backend sleep_mode_offload_cudagraph enable_nccl_comm_suspend "
    "sleep_preserve_parameter_names checkpoint_prepare_on_startup": (
        "training reuses vLLM's memory without putting it to sleep"
    ),
    "enable_lora max_loras max_lora_rank default_mm_loras fully_sharded_loras max_cpu_loras "
    "lora_dtype lora_target_modules enable_tower_connector_lora specialize_active_lora "
    "enable_mixed_moe_lora_format enable_moe_shared_loras enable_lora_embedding_modules "
    "lora_split_k_reduction max_expert_lora_rank max_lora_cls_labels": (
        "hybrid3d applies adapters itself"
    ),
    "mamba_config mamba_backend enable_mamba_cache_stochastic_rounding mamba_cache_philox_rounds "
    "kv_sharing_fast_prefill pooler_config mamba_prefill_backend mamba_ssu_algorithm engram_config "
    "kda_decode_backend kda_prefill_backend sparse_indexer_topk_backend enable_hc_sp "
    "swa_bounded_replay": "no supported model has such layers",
    "mamba_block_size enable_mamba_shared_prefix_checkpoint replayssm_buffer_len": (
        "recurrent states are not kept in the prefix cache, or replayed"
    ),
    "disable_sliding_window": "vLLM applies the windows that the trainer does",
    "served_model_name shutdown_timeout aggregate_engine_logging show_hidden_metrics_for_version "
    "ray_workers_use_nsight worker_extension_cls master_addr master_port data_parallel_address "
    "data_parallel_rpc_port numa_bind numa_bind_nodes numa_bind_cpus profiler_config "
    "data_parallel_coordinator_startup_timeout_seconds enable_shm_tensor_arena watchdog_config "
    "max_num_queued_reqs max_num_queued_tokens custom_histogram_buckets": (
        "vLLM runs inside each rank, with no server and no workers of its own"
    ),
    "disable_nccl_for_dp_synchronization prefill_schedule_interval eplb_config dp_sync_interval "
    "prefill_hold_max_wait prefill_hold_ttft_weight fault_tolerance_config elastic_ep_max_dp_size "
    "pp_microbatch_min_tokens": ("hybrid3d schedules the replicas, and experts are not balanced"),
    "all2all_backend all2all_timeout_seconds": (
        "replicas that share experts all-gather and reduce-scatter their tokens"
    ),
    "distributed_timeout_seconds cpu_distributed_timeout_seconds": (
        "vLLM's groups have the limit of actor_rollout_ref.nccl_timeout"
    ),
    "enable_flashinfer_autotune jit_monitor_mode jit_monitor_verbose": (
        "hybrid3d warms up only the kernels that it runs"
    ),
    "use_fp64_gumbel per_request_spec_decode_metrics": "hybrid3d has a sampler of its own",
    "kv_offloading_backend max_async_kv_loads_per_step max_num_inflight_kv_loads": (
        "the KV cache is not offloaded"
    ),
}
# verl gives its arguments to vLLM's server, so its users' lines have these too.
NOT_THE_ENGINES = {
    "enable_auto_tool_choice exclude_tools_when_tool_choice_none tool_call_parser "
    "tool_parser_plugin": "rollout.multi_turn.format says how tool calls are read",
    "chat_template chat_template_content_format default_chat_template_kwargs": (
        "vLLM takes and returns token ids"
    ),
    "enable_log_requests enable_log_outputs max_log_len uvicorn_log_level "
    "disable_uvicorn_access_log": "vLLM runs inside each rank, with no server",
    "swap_space disable_mm_preprocessor_cache disable_log_requests calculate_kv_scales "
    "disable_cascade_attn enable_bf16x3_router_gemm mamba_cache_mode max_long_partial_prefills "
    "max_num_partial_prefills override_attention_dtype": "only an older vLLM has it",
}
PASSED_ON = (
    "trust_remote_code config_format kv_cache_dtype cudagraph_capture_sizes "
    "max_cudagraph_capture_size ir_op_priority nnodes node_rank device_ids "
    "prefill_context_parallel_size decode_context_parallel_size dcp_comm_backend "
    "dcp_kv_cache_interleave_size cp_kv_cache_interleave_size data_parallel_rank "
    "data_parallel_start_rank data_parallel_size_local data_parallel_hybrid_lb "
    "data_parallel_external_lb data_parallel_multi_port_external_lb data_parallel_backend "
    "linear_backend enable_elastic_ep enable_dbo ubatch_size dbo_decode_token_threshold "
    "dbo_prefill_token_threshold expert_placement_strategy _api_process_count _api_process_rank "
    "block_size enable_prefix_caching prefix_caching_hash_algo kv_cache_memory_bytes "
    "max_num_scheduled_tokens long_prefill_token_threshold disable_log_stats enforce_eager "
    "disable_custom_all_reduce num_gpu_blocks_override enable_chunked_prefill "
    "scheduler_reserve_full_isl watermark disable_hybrid_kv_cache_manager otlp_traces_endpoint "
    "collect_detailed_traces kv_cache_metrics kv_cache_metrics_sample cudagraph_metrics "
    "enable_layerwise_nvtx_tracing enable_mfu_metrics enable_logging_iteration_details "
    "scheduling_policy compilation_config attention_config kernel_config kv_events_config "
    "enable_cumem_allocator attention_backend kv_cache_dtype_skip_layers mamba_cache_dtype "
    "mamba_ssm_cache_dtype prefix_match_unit additional_config async_scheduling optimization_level "
    "performance_mode fail_on_environ_validation gdn_prefill_backend "
    "cache_aware_admission_threshold cache_aware_admission_window dbo_schedule dcp_q_replicate "
    "log_level logging_config long_prefill_token_threshold_adaptive "
    "prefix_cache_retention_interval"
)


def why_argument_is_idle(name: str, value: Any) -> str:
    """Return why an argument of vLLM's has no effect, or "" if it acts.

    One that is unknown, reserved or unsupported raises an InputError.
    """
    if name in RESERVED.split():
        raise InputError(f"{SECTION}.{name} is set by hybrid3d, from its own keys")
    if name in PASSED_ON.split():
        return ""
    if reason := _row(NO_EFFECT | NOT_THE_ENGINES, name):
        return reason
    if not (feature := _row(UNSUPPORTED, name)):
        raise InputError(f"{SECTION}.{shorten(name)}: vLLM's engine has no such argument")
    if value and value not in OFF.get(name, ()):
        raise InputError(f"{SECTION}.{name}={shorten(value)}: hybrid3d does not support {feature}")
    return "that is what vLLM does anyway"


def active_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for vLLM, without those that are reported as having no effect."""
    return {k: value for k, value in arguments.items() if not why_argument_is_idle(k, value)}


def with_whole_cache_bytes(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with `kv_cache_memory_bytes`, which hybrid3d reads too, as an int."""
    size = arguments.get("kv_cache_memory_bytes")
    if size is None:
        return arguments
    if type(size) not in (int, float) or not 0 <= size <= MAX_CACHE_BYTES:
        raise ValueError(f"kv_cache_memory_bytes should be a number up to {MAX_CACHE_BYTES}")
    return arguments | {"kv_cache_memory_bytes": int(size)}


def _row(table: dict[str, str], name: str) -> str | None:
    return next((text for names, text in table.items() if name in names.split()), None)
