"""The supported families, and reading a model's config.json without transformers."""

import json
from collections.abc import Callable
from math import log
from pathlib import Path
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.models.rope import read_rope, refuse_other_values
from hybrid3d.models.spec import Family, Groups, Head, MLAConfig, ModelSpec, MoEConfig

# transformers clears a Qwen's sliding_window for both engines, unless use_sliding_window is set.
QWEN_TYPES = "qwen2", "qwen3", "qwen3_moe"
QWEN_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
DEEPSEEK_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        defaults={"max_position_embeddings": 2048},
        fixed={"bias": False, "qkv_bias": False, "logit_scale": 1.0},
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        qkv_bias=True,
        own_head_dim=False,
        defaults=QWEN_DEFAULTS,
        fixed={"qk_norm": False},
    ),
    "qwen3": Family("Qwen3ForCausalLM", qk_norm=True, defaults=QWEN_DEFAULTS | {"head_dim": 128}),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        qk_norm=True,
        defaults=QWEN_DEFAULTS | {"num_key_value_heads": 4},
        fixed={
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
            "shared_expert_intermediate_size": 0,
        },
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        defaults={
            "max_position_embeddings": 4096,
            "q_lora_rank": 1536,
            "first_k_dense_replace": 3,
            "routed_scaling_factor": 2.5,
            "norm_topk_prob": True,
        },
        fixed=DEEPSEEK_ROUTING
        | {"rope_interleave": True, "index_topk": None, "llama_4_scaling": None},
        for_vllm=DEEPSEEK_ROUTING | {"moe_router_dtype": "float32"},
    ),
}

# Settings that change the model's maths, and the only value that is supported.
FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "dual_chunk_attention_config": None,
    "partial_rotary_factor": 1.0,
    "rotary_pct": 1.0,  # this and the next are vLLM's other names for partial_rotary_factor
    "rotary_emb_fraction": 1.0,
    "is_causal": True,
    "per_layer_config": {},
}
Size = Callable[..., int]  # a key's value, checked; or a default


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object")
    return content


def read_model_spec(folder: Path, head: Head = "tokens") -> ModelSpec:
    return describe(read_json(folder / "config.json"), head, str(folder / "config.json"))


def describe(config: dict[str, Any], head: Head = "tokens", source: str = "config") -> ModelSpec:
    """The architecture that a Hugging Face config stands for; `source` names it in errors."""
    if (family := FAMILIES.get(kind := config.get("model_type", ""))) is None:
        supported = ", ".join(FAMILIES)
        raise InputError(f"{source}: model_type {kind!r} is not supported; these are: {supported}")
    config = family.defaults | config
    rope, deepseek = read_rope(config, source), kind == "deepseek_v3"
    refuse_other_values(config, FIXED | family.fixed, source)

    def size(name: str, default: int | None = None) -> int:
        value = config.get(name) or default
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{source}: {name} must be a positive integer (got {value!r})")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    head_dim, moe, latent = size("head_dim", hidden // heads), None, None
    if deepseek:
        head_dim = size("qk_nope_head_dim") + size("qk_rope_head_dim")
        moe = _deepseek_mixture(config, size)
        latent = _latent(config, size, head_dim, rope)
    elif kind == "qwen3_moe":  # transformers 5 writes the count under another name
        moe = _mixture(config, size, size("num_experts", config.get("num_local_experts")))
    if head_dim != hidden // heads and not family.own_head_dim:
        raise InputError(f"{source}: vLLM cannot run this family with head_dim={head_dim}")
    positions = size("max_position_embeddings")
    if rope["rope_type"] in ("yarn", "linear"):
        positions = int(rope.get("original_max_position_embeddings", positions) * rope["factor"])
    _check_full_attention(config, positions, source)
    return ModelSpec(
        family=family,
        layers=size("num_hidden_layers"),
        hidden=hidden,
        ffn=size("intermediate_size", moe and moe.width),
        heads=heads,
        kv_heads=heads if latent else size("num_key_value_heads", heads),
        head_dim=head_dim,
        vocab_size=size("vocab_size"),
        tied=head == "tokens" and bool(config.get("tie_word_embeddings")),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        max_positions=positions,
        rope=tuple(sorted(rope.items())),
        head=head,
        moe=moe,
        latent=latent,
        fp8_block=_fp8_block(config.get("quantization_config"), source),
        prediction_layers=config.get("num_nextn_predict_layers") or 0,
    )


def _check_full_attention(config: dict[str, Any], positions: int, source: str) -> None:
    """Refuse a sliding window, which vLLM would apply and the trainer would not."""
    for layer_type in config.get("layer_types") or []:
        if layer_type != "full_attention":
            raise InputError(f"{source}: layer_types with {layer_type!r} is not supported")
    window = None if config["model_type"] in QWEN_TYPES else config.get("sliding_window")
    if window and not (isinstance(window, int) and window >= positions):
        raise InputError(
            f"{source}: sliding_window={window!r} is not supported; remove it, or lower "
            "max_position_embeddings to it"
        )


def _mixture(config: dict[str, Any], size: Size, experts: int) -> MoEConfig:
    sizes = size("num_experts_per_tok"), size("moe_intermediate_size")
    return MoEConfig(experts, *sizes, normalise=bool(config.get("norm_topk_prob")))


def _deepseek_mixture(config: dict[str, Any], size: Size) -> MoEConfig | None:
    if (dense := config["first_k_dense_replace"] or 0) >= size("num_hidden_layers"):
        return None
    return _mixture(config, size, size("n_routed_experts"))._replace(
        first_layer=dense,
        shared_width=size("n_shared_experts") * size("moe_intermediate_size"),
        groups=Groups(size("n_group"), size("topk_group"), config["routed_scaling_factor"]),
    )


def _latent(config: dict[str, Any], size: Size, head_dim: int, rope: dict[str, Any]) -> MLAConfig:
    stretch = 1 + 0.1 * rope.get("mscale_all_dim", 0) * log(max(1, rope.get("factor", 1)))
    sizes = size("kv_lora_rank"), size("qk_rope_head_dim"), size("v_head_dim")
    return MLAConfig(config["q_lora_rank"], *sizes, scale=stretch**2 * head_dim**-0.5)


def _fp8_block(settings: Any, source: str) -> tuple[int, int] | None:
    match settings:
        case None:
            return None
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]}:
            return rows, columns
    raise InputError(f"{source}: quantization_config={settings!r} is not supported; block FP8 is")
