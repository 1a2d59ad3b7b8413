"""The supported families, and reading a model's config.json without transformers."""

import json
from collections.abc import Callable
from math import log
from pathlib import Path
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.models.decoder import Architecture, Family, Groups, Head, Latent, Mixture

QWEN_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
PLAIN_YARN = {"mscale": None, "mscale_all_dim": None}  # vLLM applies these to DeepSeek alone
DEEPSEEK_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", defaults={"max_position_embeddings": 2048}),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias=True, own_head_dim=False, defaults=QWEN_DEFAULTS),
    "qwen3": Family("Qwen3ForCausalLM", qk_norm=True, defaults=QWEN_DEFAULTS | {"head_dim": 128}),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        qk_norm=True,
        defaults=QWEN_DEFAULTS | {"num_key_value_heads": 4},
        fixed={"decoder_sparse_step": 1, "mlp_only_layers": []},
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
        fixed=DEEPSEEK_ROUTING | {"rope_interleave": True, "apply_yarn_scaling": True},
        for_vllm=DEEPSEEK_ROUTING | {"moe_router_dtype": "float32"},
    ),
}
ROPE_TYPES = "default", "llama3", "linear", "yarn"

# Settings that change the model's maths, and the only value that is supported.
FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "dual_chunk_attention_config": None,
    "partial_rotary_factor": 1.0,
    "attention_factor": None,  # transformers applies it and vLLM does not
}
Size = Callable[..., int]  # a key's value, checked; or a default


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object")
    return content


def read_architecture(folder: Path, head: Head = "tokens") -> Architecture:
    return describe(read_json(folder / "config.json"), head, str(folder / "config.json"))


def describe(config: dict[str, Any], head: Head = "tokens", source: str = "config") -> Architecture:
    """The architecture that a Hugging Face config stands for; `source` names it in errors."""
    if (family := FAMILIES.get(kind := config.get("model_type", ""))) is None:
        supported = ", ".join(FAMILIES)
        raise InputError(f"{source}: model_type {kind!r} is not supported; these are: {supported}")
    config = family.defaults | config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type, deepseek = rope.get("rope_type", rope.get("type", "default")), kind == "deepseek_v3"
    if rope_type not in (ropes := ("default", "yarn") if deepseek else ROPE_TYPES):
        supported = ", ".join(ropes)
        raise InputError(f"{source}: rope type {rope_type!r} is not supported; use {supported}")
    both_scales = deepseek and all(map(rope.get, PLAIN_YARN))
    fixed = FIXED | family.fixed | ({} if both_scales else PLAIN_YARN)
    for name, value in (config | rope).items():
        if name in fixed and value not in (fixed[name], None):
            raise InputError(f"{source}: {name}={value!r} is not supported")

    def size(name: str, default: int | None = None) -> int:
        value = config.get(name) or default
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{source}: {name} must be a positive integer (got {value!r})")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    head_dim, mixture, latent = size("head_dim", hidden // heads), None, None
    if deepseek:
        head_dim = size("qk_nope_head_dim") + size("qk_rope_head_dim")
        mixture = _deepseek_mixture(config, size)
        latent = _latent(config, size, head_dim, rope if rope_type == "yarn" else {})
    elif kind == "qwen3_moe":  # transformers 5 writes the count under another name
        mixture = _mixture(config, size, size("num_experts", config.get("num_local_experts")))
    if head_dim != hidden // heads and not family.own_head_dim:
        raise InputError(f"{source}: vLLM cannot run this family with head_dim={head_dim}")
    positions = size("max_position_embeddings")
    if rope_type == "yarn":
        positions = rope.get("original_max_position_embeddings", positions)
    if rope_type in ("yarn", "linear"):
        positions = int(positions * rope.get("factor", 1))
    return Architecture(
        family=family,
        layers=size("num_hidden_layers"),
        hidden=hidden,
        ffn=size("intermediate_size", mixture and mixture.width),
        heads=heads,
        kv_heads=heads if latent else size("num_key_value_heads", heads),
        head_dim=head_dim,
        vocabulary=size("vocab_size"),
        tied=head == "tokens" and bool(config.get("tie_word_embeddings")),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        max_positions=positions,
        rope=(rope_type, (config | rope).get("rope_theta") or 1e4, rope.get("factor")),
        head=head,
        mixture=mixture,
        latent=latent,
        fp8_block=_fp8_block(config.get("quantization_config"), source),
        prediction_layers=config.get("num_nextn_predict_layers") or 0,
    )


def _mixture(config: dict[str, Any], size: Size, experts: int) -> Mixture:
    sizes = size("num_experts_per_tok"), size("moe_intermediate_size")
    return Mixture(experts, *sizes, normalise=bool(config.get("norm_topk_prob")))


def _deepseek_mixture(config: dict[str, Any], size: Size) -> Mixture | None:
    if (dense := config["first_k_dense_replace"] or 0) >= size("num_hidden_layers"):
        return None
    return _mixture(config, size, size("n_routed_experts"))._replace(
        first_layer=dense,
        shared_width=size("n_shared_experts") * size("moe_intermediate_size"),
        groups=Groups(size("n_group"), size("topk_group"), config["routed_scaling_factor"]),
    )


def _latent(config: dict[str, Any], size: Size, head_dim: int, yarn: dict[str, Any]) -> Latent:
    stretch = 1 + 0.1 * (yarn.get("mscale_all_dim") or 0) * log(max(1, yarn.get("factor", 1)))
    sizes = size("kv_lora_rank"), size("qk_rope_head_dim"), size("v_head_dim")
    return Latent(config["q_lora_rank"], *sizes, scale=stretch**2 * head_dim**-0.5)


def _fp8_block(settings: Any, source: str) -> tuple[int, int] | None:
    match settings:
        case None:
            return None
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]}:
            return rows, columns
    raise InputError(f"{source}: quantization_config={settings!r} is not supported; block FP8 is")
