"""Computes the frequencies of a RoPE function, and its table of cosines and sines."""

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
    attn_factor = settings.pop("attn_factor", 1)  # transformers ignores it.
    config = LlamaConfig(head_dim=rope.rotary_dim)
    config.rope_parameters = settings  # The constructor would warn of other models' limits.
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies, factor * attn_factor


def rope_table(rope: RopeConfig, positions: int, device: torch.device) -> Tensor:
    """Return each position's cosines and then its sines in fp32, as [positions, rotary_dim]."""
    frequencies, factor = frequencies_of(rope)
    angles = torch.arange(positions, device=device)[:, None] * frequencies.to(device)
    return factor * torch.cat([angles.cos(), angles.sin()], dim=1)
