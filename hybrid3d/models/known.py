"""Lists the sizes of well-known models, so that they can be planned and benchmarked offline."""

import re
from typing import Any

SIZES = (
    "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads "
    "vocab_size max_position_embeddings"
)


def config(model_type: str, *sizes: int, **more: Any) -> dict[str, Any]:
    """Build a Hugging Face config from sizes in the order of `SIZES`, and any further keys."""
    return {"model_type": model_type, **dict(zip(SIZES.split(), sizes, strict=True)), **more}


def with_tower(model_type: str, text: dict[str, Any], tower: dict[str, Any]) -> dict[str, Any]:
    """Build the config of one of Qwen's vision-language models from that of its text model."""
    return {
        "model_type": model_type,
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
        "text_config": text | {"model_type": f"{model_type}_text"},
        "vision_config": tower | {"out_hidden_size": text["hidden_size"]},
    }


TIED: dict[str, Any] = {"tie_word_embeddings": True}
QWEN3_MOE: dict[str, Any] = {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
DEEPSEEK: dict[str, Any] = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
}
QWEN3_5_2B: dict[str, Any] = {"linear_num_value_heads": 16, **TIED}
QWEN3_5_35B: dict[str, Any] = {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
GLM_AIR: dict[str, Any] = {
    "head_dim": 128,
    "attention_bias": True,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
}
GPT_OSS_20B: dict[str, Any] = {
    "num_local_experts": 32,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096},
}
KNOWN = {
    "Qwen/Qwen2.5-0.5B": config("qwen2", 24, 896, 4864, 14, 2, 151936, 32768, **TIED),
    "Qwen/Qwen2.5-1.5B": config("qwen2", 28, 1536, 8960, 12, 2, 151936, 32768, **TIED),
    "Qwen/Qwen2.5-3B": config("qwen2", 36, 2048, 11008, 16, 2, 151936, 32768, **TIED),
    "Qwen/Qwen2-7B": config("qwen2", 28, 3584, 18944, 28, 4, 152064, 32768),
    "Qwen/Qwen2.5-7B": config("qwen2", 28, 3584, 18944, 28, 4, 152064, 32768),
    "Qwen/Qwen2.5-14B": config("qwen2", 48, 5120, 13824, 40, 8, 152064, 32768),
    "Qwen/Qwen2.5-32B": config("qwen2", 64, 5120, 27648, 40, 8, 152064, 32768),
    "Qwen/Qwen2.5-72B": config("qwen2", 80, 8192, 29568, 64, 8, 152064, 32768),
    "meta-llama/Meta-Llama-3-8B": config("llama", 32, 4096, 14336, 32, 8, 128256, 8192),
    "meta-llama/Meta-Llama-3-70B": config("llama", 80, 8192, 28672, 64, 8, 128256, 8192),
    "Qwen/Qwen3-0.6B": config("qwen3", 28, 1024, 3072, 16, 8, 151936, 40960, head_dim=128, **TIED),
    "Qwen/Qwen3-1.7B": config("qwen3", 28, 2048, 6144, 16, 8, 151936, 40960, head_dim=128, **TIED),
    "Qwen/Qwen3-4B": config("qwen3", 36, 2560, 9728, 32, 8, 151936, 40960, head_dim=128, **TIED),
    "Qwen/Qwen3-8B": config("qwen3", 36, 4096, 12288, 32, 8, 151936, 40960, head_dim=128),
    "Qwen/Qwen3-14B": config("qwen3", 40, 5120, 17408, 40, 8, 151936, 40960, head_dim=128),
    "Qwen/Qwen3-32B": config("qwen3", 64, 5120, 25600, 64, 8, 151936, 40960, head_dim=128),
    "Qwen/Qwen3-30B-A3B": config(
        "qwen3_moe", 48, 2048, 6144, 32, 4, 151936, 40960, moe_intermediate_size=768, **QWEN3_MOE
    ),
    "Qwen/Qwen3-235B-A22B": config(
        "qwen3_moe", 94, 4096, 12288, 64, 4, 151936, 40960, moe_intermediate_size=1536, **QWEN3_MOE
    ),
    "deepseek-ai/DeepSeek-V3": config(
        "deepseek_v3", 61, 7168, 18432, 128, 128, 129280, 163840, **DEEPSEEK
    ),
    "Qwen/Qwen3.5-2B": config("qwen3_5_text", 24, 2048, 6144, 8, 2, 248320, 262144, **QWEN3_5_2B),
    "Qwen/Qwen3.5-27B": config(
        "qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, 262144, linear_num_value_heads=48
    ),
    "Qwen/Qwen3.5-35B-A3B": config(
        "qwen3_5_moe_text", 40, 2048, 512, 16, 2, 248320, 262144, **QWEN3_5_35B
    ),
    "zai-org/GLM-4.5-Air": config("glm4_moe", 46, 4096, 10944, 96, 8, 151552, 131072, **GLM_AIR),
    "openai/gpt-oss-20b": config("gpt_oss", 24, 2880, 2880, 64, 8, 201088, 131072, **GPT_OSS_20B),
    "HuggingFaceTB/SmolLM2-135M": config("llama", 30, 576, 1536, 9, 3, 49152, 8192, **TIED),
}
QWEN2_5_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
QWEN3_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
QWEN3_SMALL_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
QWEN2_5_VL = {
    "max_position_embeddings": 128000,
    "rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]},
}
QWEN3_VL = {"max_position_embeddings": 262144}
KNOWN_WITH_TOWERS = {  # The Qwen3.5 models above are only the text parts of these.
    **{
        f"Qwen/Qwen2.5-VL-{size}": with_tower(
            "qwen2_5_vl", KNOWN[f"Qwen/Qwen2.5-{size}"] | QWEN2_5_VL, QWEN2_5_TOWER
        )
        for size in ("3B", "7B")
    },
    **{
        f"Qwen/Qwen3-VL-{size}": with_tower(
            kind, KNOWN[f"Qwen/Qwen3-{size}"] | QWEN3_VL, QWEN3_TOWER
        )
        for kind, size in [
            ("qwen3_vl", "8B"),
            ("qwen3_vl_moe", "30B-A3B"),
            ("qwen3_vl_moe", "235B-A22B"),
        ]
    },
    **{
        f"Qwen/Qwen3.5-{size}": with_tower(kind, KNOWN[f"Qwen/Qwen3.5-{size}"], tower)
        for kind, size, tower in [
            ("qwen3_5", "2B", QWEN3_SMALL_TOWER),
            ("qwen3_5", "27B", QWEN3_TOWER),
            ("qwen3_5_moe", "35B-A3B", QWEN3_TOWER),
        ]
    },
}


def known_config(hub_id: str) -> dict[str, Any] | None:
    """Return the config of a well-known model or of a variant of its size, or else None."""
    name = re.sub(r"-(Base|Instruct(-2507)?)$", "", hub_id)
    return KNOWN_WITH_TOWERS.get(name) or KNOWN.get(name)
