"""Computes the frequencies of a RoPE function."""

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hybrid3d.models.rope import RopeConfig


def frequencies_of(rope: RopeConfig) -> tuple[Tensor, float]:
    """Return a RoPE's inverse frequencies, and the factor that scales its cos and sin."""
    settings = dict(rope.settings)
    if (kind := settings["rope_type"]) == "default":
        exponents = torch.arange(0, rope.rotary_dim, 2, dtype=torch.float32) / rope.rotary_dim
        return 1.0 / settings["rope_theta"] ** exponents, 1.0
    attn_factor = settings.pop("attn_factor", 1)  # vLLM applies it, and transformers ignores it.
    config = LlamaConfig(head_dim=rope.rotary_dim)
    config.rope_parameters = settings  # The constructor would warn of other models' limits.
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies, factor * attn_factor
