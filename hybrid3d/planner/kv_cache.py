"""Computes how many bytes vLLM needs on a rank for its KV cache and for its working memory."""

from hybrid3d.models.spec import ModelSpec
from hybrid3d.parallel_state.cluster import GIB

BLOCK_TOKENS = 16  # vLLM's default
GRAPH_BYTES = 2 * GIB  # set aside for CUDA graphs and workspaces


def cache_bytes_for(
    model: ModelSpec, tp: int, item_bytes: int, sequences: int, tokens_each: int
) -> int:
    """Return the bytes of a rank's KV cache in which `sequences` can all reach `tokens_each`."""
    per_token = model.cached_per_token(tp) * item_bytes
    blocks = sequences * (tokens_each // BLOCK_TOKENS + 2) + 1  # vLLM keeps one block empty
    return blocks * BLOCK_TOKENS * per_token


def working_bytes(model: ModelSpec, tp: int, item_bytes: int, tokens: int, sequences: int) -> int:
    """Estimate from above the bytes that vLLM needs for activations, logits and CUDA graphs."""
    layers, hidden_size = model.layer_counts, model.hidden_size
    per_token = 8 * hidden_size + 3 * max(layer.mlp.dense_size for layer in layers) // tp
    per_token += max(layer.mlp.routed_per_token(hidden_size) for layer in layers)
    workspace = max(layer.mixer.prefill_workspace(tp) for layer in layers)
    activations = (2 * tokens * per_token + workspace) * item_bytes
    logits = 24 * sequences * model.vocab_size
    return activations + logits + GRAPH_BYTES
