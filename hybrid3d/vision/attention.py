"""Attention for Qwen's towers, whose many windows transformers would loop over in Python."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

# Those towers give all their windows at once to an implementation with "flash" in its name.
NAME = "hybrid3d_flash_windows"


def attend_in_windows(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    **_: Any,
) -> tuple[Tensor, None]:
    """Let each patch of [1, heads, patches, head_dim] attend to all patches of its window."""
    if query.is_cuda and query.dtype != torch.float32:
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        sizes = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
        # With a reach, torch takes FlashAttention, and not cuDNN, which plans anew for each size.
        reach = max_length_q, max_length_q
        output: Any = varlen_attn(q, k, v, *sizes, scale=scaling, window_size=reach)
        return output[None], None
    lengths = cu_seq_lens_q.diff().tolist()
    windows = zip(*(x.split(lengths, dim=2) for x in (query, key, value)), strict=True)
    outputs = [F.scaled_dot_product_attention(q, k, v, scale=scaling) for q, k, v in windows]
    return torch.cat(outputs, dim=2).transpose(1, 2), None
