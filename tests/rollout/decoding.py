"""What the tests of our decode step inside vLLM have in common."""

import numpy as np

from tests import oracle

WIDE = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
WIDE |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "num_hidden_layers": 3}
GPU_SHAPES = {
    "qwen3": {"head_dim": 128},
    "gemma3_text": {"head_dim": 256, "num_hidden_layers": 3},
    "qwen3_moe": {"moe_intermediate_size": 128},
    "glm4_moe": {"moe_intermediate_size": 128},
    "qwen3_5_text": WIDE,
    "qwen3_next": WIDE | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
}


def gaps_to(model, turns):
    gaps = []
    for turn in turns:
        ids = turn.prompt_ids.tolist(), turn.tokens.ids.tolist()
        want = oracle.log_probs_and_entropy(model, *ids)[0].detach().numpy()
        gaps += np.abs(want - turn.tokens.log_probs).tolist()
    return gaps


def is_fitted(engine):
    return [layer.is_fitted for layer in engine._fp8_layers.values()]
