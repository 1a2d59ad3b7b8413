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
    "max_num_batched_tokens"
)

FOR_RECURRENT_LAYERS = "mamba_cache_dtype", "mamba_ssm_cache_dtype", "gdn_prefill_backend"

# Unless they are off, these would make vLLM sample from another distribution than the trainer's.
UNSUPPORTED = {
    "logits_processors": "logits processors, which the trainer's log-probs would leave out",
    "speculative_config spec_method spec_model spec_tokens": "speculative decoding",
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
    "cpu_offload_params offload_num_in_group offload_prefetch_step offload_params": (
        "vLLM loads no weights, but generates from the trainer's"
    ),
    "allowed_local_media_path allowed_media_domains language_model_only limit_mm_per_prompt "
    "enable_mm_embeds interleave_mm_strings media_io_kwargs mm_processor_kwargs "
    "mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb "
    "mm_encoder_only mm_encoder_tp_mode mm_encoder_attn_backend mm_encoder_attn_dtype "
    "mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin "
    "skip_mm_profiling video_pruning_rate mm_tensor_ipc mm_ipc_gpu_memory_gb "
    "disable_chunked_mm_input enable_mm_processor_stats ec_transfer_config": "prompts are text",
    "enable_sleep_mode": "training reuses vLLM's memory without it",
    "enable_lora max_loras max_lora_rank default_mm_loras fully_sharded_loras max_cpu_loras "
    "lora_dtype lora_target_modules enable_tower_connector_lora specialize_active_lora "
    "enable_mixed_moe_lora_format enable_moe_shared_loras": "hybrid3d applies adapters itself",
    "mamba_config mamba_backend enable_mamba_cache_stochastic_rounding mamba_cache_philox_rounds "
    "kv_sharing_fast_prefill pooler_config": "no supported model has such layers",
    "mamba_block_size mamba_cache_mode": "recurrent states are not kept in the prefix cache",
    "disable_sliding_window": "vLLM applies the windows that the trainer does",
    "served_model_name shutdown_timeout aggregate_engine_logging show_hidden_metrics_for_version "
    "ray_workers_use_nsight worker_extension_cls master_addr master_port data_parallel_address "
    "data_parallel_rpc_port numa_bind numa_bind_nodes numa_bind_cpus profiler_config": (
        "vLLM runs inside each rank, with no server and no workers of its own"
    ),
    "disable_nccl_for_dp_synchronization prefill_schedule_interval eplb_config": (
        "hybrid3d schedules the replicas, and experts are not balanced"
    ),
    "all2all_backend": "replicas that share experts all-gather and reduce-scatter their tokens",
    "kv_offloading_backend": "the KV cache is not offloaded",
    "override_attention_dtype": "vLLM reads it only on ROCm",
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
    "swap_space disable_mm_preprocessor_cache disable_log_requests": "only an older vLLM has it",
}
PASSED_ON = (
    "trust_remote_code config_format kv_cache_dtype cudagraph_capture_sizes "
    "max_cudagraph_capture_size ir_op_priority nnodes node_rank distributed_timeout_seconds "
    "cpu_distributed_timeout_seconds device_ids prefill_context_parallel_size "
    "decode_context_parallel_size dcp_comm_backend dcp_kv_cache_interleave_size "
    "cp_kv_cache_interleave_size data_parallel_rank data_parallel_start_rank "
    "data_parallel_size_local data_parallel_hybrid_lb data_parallel_external_lb "
    "data_parallel_multi_port_external_lb data_parallel_backend linear_backend enable_elastic_ep "
    "enable_dbo ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold "
    "expert_placement_strategy _api_process_count _api_process_rank block_size "
    "enable_prefix_caching prefix_caching_hash_algo disable_cascade_attn kv_cache_memory_bytes "
    "max_num_scheduled_tokens max_num_partial_prefills max_long_partial_prefills "
    "long_prefill_token_threshold use_fp64_gumbel disable_log_stats enforce_eager "
    "disable_custom_all_reduce num_gpu_blocks_override enable_chunked_prefill "
    "scheduler_reserve_full_isl watermark disable_hybrid_kv_cache_manager otlp_traces_endpoint "
    "collect_detailed_traces kv_cache_metrics kv_cache_metrics_sample cudagraph_metrics "
    "enable_layerwise_nvtx_tracing enable_mfu_metrics enable_logging_iteration_details "
    "jit_monitor_mode jit_monitor_verbose scheduling_policy compilation_config attention_config "
    "kernel_config enable_flashinfer_autotune enable_bf16x3_router_gemm kv_events_config "
    "enable_cumem_allocator attention_backend calculate_kv_scales kv_cache_dtype_skip_layers "
    "mamba_cache_dtype mamba_ssm_cache_dtype prefix_match_unit additional_config async_scheduling "
    "optimization_level performance_mode fail_on_environ_validation gdn_prefill_backend"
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
