"""verl takes two kernels from flash-attn. These work whether or not that package is installed."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

try:
    from flash_attn import flash_attn_varlen_func
except ImportError:
    flash_attn_varlen_func = None

ATTENTION = "varlen"  # This is the name of `PackedAttention` in transformers' registry.
ATTENTION_KERNEL = "flash-attn" if flash_attn_varlen_func else "torch varlen_attn"


def sequence_bounds(position_ids: Tensor) -> tuple[Tensor, int]:
    """Return cu_seqlens and max_seqlen of a packed row, whose sequences start at position 0."""
    if len(position_ids) != 1:
        raise ValueError("attention needs one packed row: set model.use_remove_padding=true")
    starts = (position_ids[0] == 0).nonzero()[:, 0]
    cu_seqlens = torch.cat([starts, starts.new_full([1], position_ids.shape[1])]).int()
    return cu_seqlens, int(cu_seqlens.diff().max())


class PackedAttention:
    """Computes causal attention within each sequence of a packed row, for transformers' models.

    verl gives the model `position_ids` and no cu_seqlens. Finding the bounds waits for the device,
    but all layers receive the same tensor, so only the first layer of a pass has to find them.
    """

    def __init__(self) -> None:
        self.position_ids: Tensor | None = None
        self.bounds = torch.empty(0), 0

    def __call__(
        self,
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        *,
        position_ids: Tensor,
        scaling: float,
        **_: Any,
    ) -> tuple[Any, None]:
        """Take [1, heads, tokens, head_dim], and return [1, tokens, heads, head_dim]."""
        if position_ids is not self.position_ids:
            self.bounds, self.position_ids = sequence_bounds(position_ids), position_ids
        cu_seqlens, max_seqlen = self.bounds
        # Under autocast, rotary embeddings can leave the queries and keys in fp32.
        q, k, v = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
        inputs = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
        if flash_attn_varlen_func:
            output = flash_attn_varlen_func(*inputs, softmax_scale=scaling, causal=True)
        else:
            output = varlen_attn(*inputs, scale=scaling, window_size=(-1, 0))
        return output.unsqueeze(0), None


def log_probs(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    """Return each label's log-prob in fp32, from logits of shape [tokens, vocab_size].

    With `inplace_backward`, the backward pass stores the logits' gradient in the logits' memory.
    """
    return _LabelLogProbs.apply(logits, labels, inplace_backward)


class _LabelLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, inplace: bool) -> Tensor:
        result, lse = _log_probs_fwd(logits.detach(), labels.unsqueeze(1))
        ctx.inplace = inplace
        ctx.save_for_backward(logits, labels, lse)
        return result

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
        logits, labels, lse = ctx.saved_tensors
        buffer = logits.detach() if ctx.inplace else logits.clone()
        _log_probs_bwd(buffer, labels.unsqueeze(1), lse, dout.contiguous().unsqueeze(1))
        return buffer, None, None


# Compiled, these two read bf16 logits without making an fp32 copy of them.


@torch.compile(dynamic=False)
def _log_probs_fwd(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    lse = torch.logsumexp(logits.float(), dim=1, keepdim=True)
    return (logits.gather(1, labels) - lse).squeeze(1), lse


@torch.compile(dynamic=False)
def _log_probs_bwd(logits: Tensor, labels: Tensor, lse: Tensor, dout: Tensor) -> None:
    probs = torch.exp(logits - lse)
    token_ids = torch.arange(logits.shape[1], device=logits.device)
    logits.copy_(dout * torch.where(token_ids == labels, 1 - probs, -probs))
