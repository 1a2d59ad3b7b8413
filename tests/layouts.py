"""The layouts that are trained and planned: ranks, family, shape and settings."""

from tests import tiny

TIED = {"tie_word_embeddings": True}
BIASES = {"attention_bias": True, "mlp_bias": True}
WINDOWS = tiny.WINDOW | {"use_sliding_window": True, "max_window_layers": 0}
OVERRIDDEN = {"model__override_config__rms_norm_eps": 0.1}
NORMALISED = {"norm_topk_prob": True}
DEEP = {"num_hidden_layers": 7}
INTERLEAVED = {"actor__megatron__virtual_pipeline_model_parallel_size": 2}
OVERLAP = {"actor__megatron__overlap_param_gather": True}
OFFLOAD = {"actor__megatron__optimizer_offload": True, "ref__megatron__param_offload": True}
RECOMPUTE = {"model__enable_gradient_checkpointing": True}
FSDP = {"actor__strategy": "fsdp2"}
PREFETCH = {"actor__fsdp_config__forward_prefetch": True}
STAY = {"actor__fsdp_config__reshard_after_forward": False}
ACTIVATIONS = {"model__enable_activation_offload": True}
REPLAY = {"actor__router_replay__mode": "R3"}
ONE_FIRST = {"actor__megatron__override_transformer_config__num_layers_in_first_pipeline_stage": 1}

# Every model has 8 heads and 2 KV heads, 101 words and, but for Qwen2, a head size of
# its own.
LAYOUTS = {
    "1 rank": (1, "qwen2", {}, {"model__share_prompts": False}),
    "DP2": (2, "qwen3", TIED, OVERLAP | OFFLOAD),
    "DP2-2": (2, "qwen2", {}, {"gen_tp": 2}),
    "TP2-1": (2, "qwen2", WINDOWS, {"tp": 2} | RECOMPUTE),
    "TP2-1 without SP": (2, "qwen3", {}, {"tp": 2, "actor__megatron__sequence_parallel": False}),
    "PP2-1": (2, "llama", TIED | BIASES, {"pp": 2} | ONE_FIRST),
    "PP2-2": (2, "qwen2", TIED, {"pp": 2, "gen_tp": 2} | RECOMPUTE),
    "TP2.PP2-2": (4, "qwen3", TIED, {"tp": 2, "pp": 2, "gen_tp": 2}),
    "TP2.DP2-4": (
        4,
        "qwen2",
        {},
        {"tp": 2, "gen_tp": 4, "ref__megatron__pipeline_model_parallel_size": 2},
    ),
    "PP2.DP2-1": (4, "llama", TIED, {"pp": 2} | OVERLAP),
    "TP4.PP2-2": (8, "qwen2", {}, {"tp": 4, "pp": 2, "gen_tp": 2}),
    "PP2 interleaved": (2, "qwen3", DEEP, {"pp": 2} | INTERLEAVED),
    "PP3 interleaved": (3, "llama", DEEP, {"pp": 3} | INTERLEAVED | RECOMPUTE),
    "TP2.PP2.DP2-2 interleaved": (
        8,
        "qwen2",
        DEEP | TIED,
        {"tp": 2, "pp": 2, "gen_tp": 2} | INTERLEAVED | OVERLAP,
    ),
    # Every expert has weights of its own, so none can stand in another's place.
    "MoE, 1 rank": (1, "qwen3_moe", {"mlp_only_layers": [1]}, RECOMPUTE),
    "MoE, EP2": (2, "qwen3_moe", NORMALISED, {"ep": 2} | OFFLOAD),
    "MoE, EP2.PP2-2": (
        4,
        "qwen3_moe",
        NORMALISED | TIED,
        {"ep": 2, "pp": 2, "gen_tp": 2, "gen_ep": 2},
    ),
    "MoE, TP2.EP2-2": (4, "qwen3_moe", NORMALISED, {"tp": 2, "ep": 2, "gen_tp": 2}),
    "MoE, TP2.EP2.DP2-1": (4, "qwen3_moe", {}, {"tp": 2, "ep": 2, "expert_tp": 1} | OVERLAP),
    "MoE, EP4-2": (4, "qwen3_moe", NORMALISED, {"ep": 4, "gen_tp": 2, "gen_ep": 2}),
    "DeepSeek, 1 rank": (1, "deepseek_v3", {"q_lora_rank": None}, {}),
    "DeepSeek, EP2": (2, "deepseek_v3", {}, {"ep": 2}),
    "DeepSeek, EP2.PP2-2": (
        4,
        "deepseek_v3",
        {},
        {"ep": 2, "pp": 2, "gen_tp": 2, "gen_ep": 2} | ONE_FIRST | REPLAY | RECOMPUTE,
    ),
    "DeepSeek, TP2.EP2-2": (4, "deepseek_v3", {}, {"tp": 2, "ep": 2, "gen_tp": 2} | REPLAY),
    "DeepSeek, EP4-2": (4, "deepseek_v3", {}, {"ep": 4, "gen_tp": 2, "gen_ep": 2}),
    "FSDP, 1 rank": (1, "llama", {}, FSDP | ACTIVATIONS | OVERRIDDEN),
    "FSDP, DP2": (2, "qwen3", {}, FSDP | OFFLOAD | {"actor__fsdp_config__param_offload": True}),
    "FSDP, DP4-2": (4, "qwen2", TIED, FSDP | PREFETCH | RECOMPUTE | ACTIVATIONS | {"gen_tp": 2}),
    "FSDP, DP2x2-1": (4, "llama", {}, FSDP | {"actor__fsdp_config__fsdp_size": 2} | STAY),
    "FSDP, DP2.TP2-2": (4, "qwen3", {}, FSDP | ACTIVATIONS | {"tp": 2, "gen_tp": 2}),
    "FSDP, DP2.PP2-1": (4, "qwen2", TIED, FSDP | PREFETCH | {"pp": 2}),
    "FSDP, DP2.PP2 interleaved": (4, "llama", DEEP | TIED, FSDP | INTERLEAVED | {"pp": 2}),
    "FSDP, MoE DP2": (2, "qwen3_moe", {}, FSDP | RECOMPUTE | REPLAY),
    "FSDP, DeepSeek DP2.TP2-2": (4, "deepseek_v3", {}, FSDP | {"tp": 2, "gen_tp": 2}),
    "TP2-2 with biases": (2, "llama", BIASES, {"tp": 2, "gen_tp": 2}),
    "TP4-1 with QK norm": (4, "qwen3", {}, {"tp": 4}),
}
