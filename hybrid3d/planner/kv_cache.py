"""Computes how many bytes vLLM needs on a rank for its KV cache and for its working memory."""

from collections import Counter
from math import ceil
from typing import NamedTuple

from hybrid3d.models.spec import ModelSpec
from hybrid3d.parallel_state.cluster import GIB

BLOCK_TOKENS = 16  # vLLM's default
GRAPH_BYTES = 2 * GIB  # set aside for CUDA graphs and workspaces


class Blocks(NamedTuple):
    """Describes vLLM's pool of blocks, on which all groups of layers draw."""

    tokens: int
    bytes: int
    groups: dict[tuple[bool, int | None], int]  # by whether they are recurrent, and their window


def blocks_of(model: ModelSpec, tp: int, item_bytes: int) -> Blocks:
    """Return the size of a block of a rank's KV cache, and the groups that its layers form.

    vLLM puts the layers of each kind into groups of one size. A recurrent state takes one block, so
    blocks grow until they can hold one.
    """
    kinds: Counter[tuple[bool, int | None]] = Counter()
    per_token = state = 0
    for layer, count in model.layer_counts.items():
        own_state = layer.mixer.state_bytes(tp, max(2, item_bytes))  # No state is in FP8.
        kinds[bool(own_state), layer.mixer.sliding_window] += count
        per_token = max(per_token, layer.mixer.cached_per_token(tp) * item_bytes)
        state = max(state, own_state)
    fewest, most = min(kinds.values()), max(kinds.values())
    group = most if most < 1.5 * fewest else fewest
    block = BLOCK_TOKENS * max(1, ceil(state / (BLOCK_TOKENS * per_token)))
    groups = {kind: ceil(count / group) for kind, count in kinds.items()}
    return Blocks(block, block * per_token * group, groups)


def cache_bytes_for(
    model: ModelSpec, tp: int, item_bytes: int, sequences: int, tokens_each: int
) -> int:
    """Return the bytes of a rank's KV cache in which `sequences` can all reach `tokens_each`."""
    block, count = blocks_of(model, tp, item_bytes), 1  # vLLM keeps one block empty
    for (recurrent, window), groups in block.groups.items():
        # While it is prefilled, a sequence may hold more than its window. One can hold it all.
        lengths = tokens_each, min(tokens_each, window or tokens_each)
        whole, kept = (length // block.tokens + 2 for length in lengths)
        count += groups * (sequences if recurrent else whole + (sequences - 1) * kept)
    return count * block.bytes


def working_bytes(
    model: ModelSpec, tp: int, item_bytes: int, tokens: int, rows: int, dp: int = 1
) -> int:
    """Estimate from above the bytes that vLLM needs for activations, logits and CUDA graphs.

    A decode pass has at most `rows`. A rank's experts get the tokens of all `dp` replicas that
    share them.
    """
    layers, hidden_size = model.layer_counts, model.hidden_size
    per_token = 8 * hidden_size + 3 * max(layer.mlp.dense_size for layer in layers) // tp
    per_token += dp * max(layer.mlp.routed_per_token(hidden_size) for layer in layers)
    if model.moe and model.lora and model.lora.adapts_experts:  # an adapter's output, at its widest
        per_token += dp * model.moe.top_k * max(hidden_size, 2 * model.moe.intermediate_size) // 2
    workspace = max(layer.mixer.prefill_workspace(tp) for layer in layers)
    activations = (2 * tokens * per_token + workspace) * item_bytes
    logits = 24 * rows * model.vocab_size
    return activations + logits + GRAPH_BYTES
