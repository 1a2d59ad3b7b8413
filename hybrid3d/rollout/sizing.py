"""How large the KV cache may be. Pure arithmetic, in bytes."""

from hybrid3d.models.decoder import Architecture

BLOCK_TOKENS = 16  # vLLM's default
GIB = 2**30


def cache_bytes_for(
    model: Architecture, tp: int, item_bytes: int, sequences: int, tokens_each: int
) -> int:
    """A cache in which this many sequences reach their full length."""
    per_token = 2 * model.layers * max(1, model.kv_heads // tp) * model.head_dim * item_bytes
    blocks = sequences * (tokens_each // BLOCK_TOKENS + 2) + 1  # vLLM keeps one block empty
    return blocks * BLOCK_TOKENS * per_token


def working_bytes(
    model: Architecture, tp: int, item_bytes: int, tokens: int, sequences: int
) -> int:
    """An upper estimate of vLLM's needs beside weights and cache: activations, logits, graphs."""
    activations = 2 * tokens * (8 * model.hidden + 3 * model.ffn // tp) * item_bytes
    logits = 24 * sequences * model.vocabulary
    return activations + logits + 2 * GIB
