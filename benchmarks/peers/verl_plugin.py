"""verl imports this module in its Ray workers, as `external_lib` and for `custom_sampler`."""

from typing import Any

from transformers import AttentionInterface
from verl.utils import torch_functional

from benchmarks.peers import kernels

AttentionInterface.register(kernels.ATTENTION, kernels.PackedAttention())

# Without flash-attn, verl's unfused head runs a Python loop with one pass for each token.
if not torch_functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE:  # The spelling is verl's.
    torch_functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE = True
    torch_functional.logprobs_from_logits_flash_attn = kernels.log_probs


def replay_buffer(**arguments: Any) -> Any:
    """Build verl's usual buffer, but poll it every 50 ms: its 2 s would count as generation."""
    from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

    return ReplayBuffer(**arguments, poll_interval=0.05)
