"""The two passes over the logits that give log-probs and entropy, and then their gradient.

The logits are [tokens, vocab_size], and may be only one TP rank's part of the vocabulary.
Throughout, z is scale × logits, where the scale is 1 / temperature.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.dispatch import by_device


def softmax_sums_torch(logits: Tensor, scale: float) -> Tensor:
    """Return the per-token reductions over the vocabulary that log-probs and entropy need.

    With z = logits * scale and e = exp(z - max z), they are each token's max z, sum of e and sum of
    e * z, as [3, tokens].
    """
    z = logits.float() * scale
    z_max = z.amax(dim=1)
    e = (z - z_max[:, None]).exp_()
    return torch.stack([z_max, e.sum(dim=1), (e * z).sum(dim=1)])


@triton.jit(do_not_specialize=["tokens"])
def _softmax_sums_kernel(logits, out, tokens, stride, vocab_size, scale, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    z_max = -1e30
    total, weighted = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < vocab_size:
        ids = start + tl.arange(0, BLOCK)
        z = tl.load(logits + token * stride + ids, mask=ids < vocab_size).to(tl.float32) * scale
        z = tl.where(ids < vocab_size, z, -1e30)
        new_max = tl.maximum(z_max, tl.max(z))
        rescale, e = tl.exp(z_max - new_max), tl.exp(z - new_max)
        total, weighted = total * rescale + e, weighted * rescale + e * z
        z_max = new_max
        start += BLOCK
    tl.store(out + token, z_max)
    tl.store(out + tokens + token, tl.sum(total))
    tl.store(out + 2 * tokens + token, tl.sum(weighted))


def softmax_sums_triton(logits: Tensor, scale: float) -> Tensor:
    tokens, vocab_size = logits.shape
    out = logits.new_empty(3, tokens, dtype=torch.float32)
    _softmax_sums_kernel[(tokens,)](
        logits, out, tokens, logits.stride(0), vocab_size, scale, 4096, num_warps=8
    )
    return out


def logit_gradient_torch(logits: Tensor, labels: Tensor, terms: Tensor, scale: float) -> Tensor:
    """Return the gradient with respect to the logits. The Triton version overwrites the logits.

    With z = logits * scale, `terms` is [4, tokens]: logsumexp z, the mean of z under the softmax,
    and the gradients of the log-prob and of the entropy. A label outside [0, vocab_size) belongs to
    another TP rank.
    """
    lse, mean, dlog_prob, dentropy = terms[:, :, None]
    z = logits.float() * scale
    dz = (z - lse).exp_() * (dentropy * (mean - z) - dlog_prob)
    dz += dlog_prob * (torch.arange(z.shape[1]) == labels[:, None])
    return (dz * scale).to(logits.dtype)


@triton.jit(do_not_specialize=["tokens"])
def _logit_gradient_kernel(
    logits, labels, terms, tokens, stride, vocab_size, scale, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    lse, mean = tl.load(terms + token), tl.load(terms + tokens + token)
    dlog_prob, dentropy = tl.load(terms + 2 * tokens + token), tl.load(terms + 3 * tokens + token)
    pointers = logits + token * stride + ids
    z = tl.load(pointers, mask=ids < vocab_size).to(tl.float32) * scale
    dz = tl.exp(z - lse) * (dentropy * (mean - z) - dlog_prob)
    dz += tl.where(ids == tl.load(labels + token), dlog_prob, 0.0)
    tl.store(pointers, dz * scale, mask=ids < vocab_size)


def logit_gradient_triton(logits: Tensor, labels: Tensor, terms: Tensor, scale: float) -> Tensor:
    tokens, vocab_size = logits.shape
    _logit_gradient_kernel[(tokens, triton.cdiv(vocab_size, 4096))](
        logits, labels, terms.contiguous(), tokens, logits.stride(0), vocab_size, scale,
        4096, num_warps=8,
    )  # fmt: skip
    return logits


softmax_sums = by_device(cpu=softmax_sums_torch, gpu=softmax_sums_triton)
logit_gradient = by_device(cpu=logit_gradient_torch, gpu=logit_gradient_triton)
