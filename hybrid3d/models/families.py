"""The supported families, and reading a model's config.json without transformers."""

import json
from pathlib import Path
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.models.decoder import Architecture, Family, Head, Mixture

QWEN_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", defaults={"max_position_embeddings": 2048}),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias=True, own_head_dim=False, defaults=QWEN_DEFAULTS),
    "qwen3": Family("Qwen3ForCausalLM", qk_norm=True, defaults=QWEN_DEFAULTS | {"head_dim": 128}),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        qk_norm=True,
        experts=True,
        defaults=QWEN_DEFAULTS | {"num_key_value_heads": 4},
    ),
}
ROPE_TYPES = "default", "llama3", "linear", "yarn"

# Settings that change the model's maths, and the only value that is supported.
FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "quantization_config": None,
    "dual_chunk_attention_config": None,
    "partial_rotary_factor": 1.0,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    # transformers applies these three and vLLM does not, so the two would disagree.
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}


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
    if (family := FAMILIES.get(config.get("model_type", ""))) is None:
        kind, supported = config.get("model_type"), ", ".join(FAMILIES)
        raise InputError(f"{source}: model_type {kind!r} is not supported; these are: {supported}")
    config = family.defaults | config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ROPE_TYPES:
        supported = ", ".join(ROPE_TYPES)
        raise InputError(f"{source}: rope type {rope_type!r} is not supported; use {supported}")
    for name, value in (config | rope).items():
        if name in FIXED and value not in (FIXED[name], None):
            raise InputError(f"{source}: {name}={value!r} is not supported")

    def size(name: str, default: int | None = None) -> int:
        value = config.get(name) or default
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{source}: {name} must be a positive integer (got {value!r})")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    head_dim = size("head_dim", hidden // heads)
    if head_dim != hidden // heads and not family.own_head_dim:
        raise InputError(f"{source}: vLLM cannot run this family with head_dim={head_dim}")
    positions = size("max_position_embeddings")
    if rope_type == "yarn":
        positions = rope.get("original_max_position_embeddings", positions)
    if rope_type in ("yarn", "linear"):
        positions = int(positions * rope.get("factor", 1))
    mixture = None
    if family.experts:  # transformers 5 writes the count under another name
        experts = size("num_experts", config.get("num_local_experts"))
        mixture = Mixture(experts, size("num_experts_per_tok"), bool(config.get("norm_topk_prob")))
    return Architecture(
        family=family,
        layers=size("num_hidden_layers"),
        hidden=hidden,
        ffn=size("moe_intermediate_size" if mixture else "intermediate_size"),
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=head_dim,
        vocabulary=size("vocab_size"),
        tied=head == "tokens" and bool(config.get("tie_word_embeddings")),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        max_positions=positions,
        head=head,
        mixture=mixture,
    )
