"""How large the KV cache may be. Pure arithmetic, in bytes."""

from hybrid3d.models.spec import ModelSpec
from hybrid3d.parallel_state.cluster import GIB

BLOCK_TOKENS = 16  # vLLM's default


def cache_bytes_for(
    model: ModelSpec, tp: int, item_bytes: int, sequences: int, tokens_each: int
) -> int:
    """A cache in which this many sequences reach their full length."""
    per_token = model.cached_per_token(tp) * item_bytes
    blocks = sequences * (tokens_each // BLOCK_TOKENS + 2) + 1  # vLLM keeps one block empty
    return blocks * BLOCK_TOKENS * per_token


def working_bytes(model: ModelSpec, tp: int, item_bytes: int, tokens: int, sequences: int) -> int:
    """An upper estimate of vLLM's needs beside weights and cache: activations, logits, graphs."""
    width = 8 * model.hidden + 3 * max(model.mlp_widths, default=0) // tp
    if moe := model.moe:
        width += moe.per_token * (model.hidden + 3 * moe.width)
    activations = 2 * tokens * width * item_bytes
    if model.latent:  # a long prefill expands up to 64K cached tokens to all heads at once
        activations += 2**16 * 3 * model.heads // tp * model.head_dim * item_bytes
    logits = 24 * sequences * model.vocab_size
    return activations + logits + 2 * GIB
