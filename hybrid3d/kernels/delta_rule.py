"""Gated DeltaNet's convolution, recurrence and norm, over sequences that are packed in a row.

A GPU runs fla-core's kernels. The plain torch ones take one sequence at a time.
"""

import os
from functools import lru_cache
from itertools import pairwise
from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid3d.kernels.dispatch import by_device

CHUNK_TOKENS, L2_EPS = 64, 1e-6

# fla-core would prefer two other back ends to its Triton kernels, and both compile with nvcc.
# It reads these at each call, so it may have been imported already.
os.environ.setdefault("FLA_TILELANG", "0")
os.environ.setdefault("FLA_FLASH_QLA", "0")


def convolve_one(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve [tokens, channels] with [channels, 1, width], and apply SiLU.

    The first width - 1 tokens are only context, and have no output.
    """
    return F.silu(F.conv1d(x.T, weight, groups=len(weight))).T


def delta_rule_one(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return one sequence's output, and the state [value heads, key dim, value dim] after it.

    At each token the state S decays, gains k (beta (v - k S)) as an outer product, and gives q S.
    Within a chunk of tokens, those corrections solve one triangular system.
    """
    repeats, dtype = v.shape[1] // q.shape[1], v.dtype
    q, k = (unit_length(x.float()).repeat_interleave(repeats, dim=1) for x in (q, k))
    inputs = q * q.shape[2] ** -0.5, k, v, log_decay[..., None], beta[..., None]
    chunks = (x.float().transpose(0, 1).split(CHUNK_TOKENS, dim=1) for x in inputs)
    outputs = []
    for queries, keys, values, logs, strength in zip(*chunks, strict=True):
        total = logs.cumsum(dim=1)
        later = torch.ones(total.shape[1], total.shape[1], dtype=torch.bool, device=v.device).triu(
            1
        )
        decay = (total - total.mT).masked_fill(later, -inf).exp()
        errors = strength * (values - total.exp() * keys @ state)
        system = strength * (keys @ keys.mT) * decay
        writes = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
        outputs.append(total.exp() * queries @ state + (queries @ keys.mT * decay) @ writes)
        state = total[:, -1:].exp() * state + (keys * (total[:, -1:] - total).exp()).mT @ writes
    return torch.cat(outputs, dim=1).transpose(0, 1).to(dtype), state


def unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + L2_EPS)


def convolve_torch(x: Tensor, weight: Tensor, ends: list[int], _: Tensor) -> Tensor:
    padded = (F.pad(x[own], (0, 0, weight.shape[2] - 1, 0)) for own in _slices(ends))
    return torch.cat([convolve_one(each, weight) for each in padded])


@lru_cache(maxsize=64)
def _on_host(ends: tuple[int, ...]) -> Tensor:
    """Return the same tensor to every layer, as fla-core caches its tables by that identity."""
    return torch.tensor(ends)


def convolve_fla(x: Tensor, weight: Tensor, ends: list[int], cu_seqlens: Tensor) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    lengths = {"cu_seqlens": cu_seqlens, "cu_seqlens_cpu": _on_host(tuple(ends))}
    return causal_conv1d(x[None], weight[:, 0], activation="silu", **lengths)[0][0]


def delta_rule_torch(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, ends: list[int], _: Tensor
) -> Tensor:
    state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2], dtype=torch.float32)
    each = (delta_rule_one(q[s], k[s], v[s], log_decay[s], beta[s], state) for s in _slices(ends))
    return torch.cat([output for output, _ in each])


def _slices(ends: list[int]) -> list[slice]:
    return [slice(*pair) for pair in pairwise(ends)]


def delta_rule_fla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    ends: list[int],
    cu_seqlens: Tensor,
) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    lengths = {"cu_seqlens": cu_seqlens, "cu_seqlens_cpu": _on_host(tuple(ends))}
    batched = (x[None] for x in (q, k, v, log_decay, beta))
    return chunk_gated_delta_rule(*batched, use_qk_l2norm_in_kernel=True, **lengths)[0][0]


def gated_norm_torch(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps) * F.silu(gate)


def gated_norm_fla(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, gate, weight, None, eps=eps)


gated_norm = by_device(cpu=gated_norm_torch, gpu=gated_norm_fla)
# These take the sequences' ends twice: on the host, and as cu_seqlens on the device.
convolve = by_device(cpu=convolve_torch, gpu=convolve_fla)
delta_rule = by_device(cpu=delta_rule_torch, gpu=delta_rule_fla)
