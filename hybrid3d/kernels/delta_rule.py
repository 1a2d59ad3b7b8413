"""Gated DeltaNet's recurrence and norm, over a prefix tree that is packed in a row.

A GPU runs fla-core's kernels. The plain torch ones take one sequence at a time.
"""

import os
from functools import lru_cache
from itertools import pairwise
from math import inf
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid3d.kernels.dispatch import by_device

CHUNK_TOKENS = 64

# fla-core would prefer two other back ends to its Triton kernels, and both compile with nvcc.
# It reads these at each call, so it may have been imported already.
os.environ.setdefault("FLA_TILELANG", "0")
os.environ.setdefault("FLA_FLASH_QLA", "0")


class Sequences(NamedTuple):
    ends: list[int]  # This is the host's copy of cu_seqlens, and starts with 0.
    cu_seqlens: Tensor


class Prefixes(NamedTuple):
    """Describes what comes before the runs that continue others. Each prefix is here once."""

    rows: Tensor  # of one prefix after another
    sequences: Sequences  # among `rows`
    of_runs: Tensor  # the number of each run's prefix, counted from 1, or 0 for none


class Inputs(NamedTuple):
    """Holds the recurrence's inputs, which are [tokens, heads, ...]."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor


def delta_rule_one(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return one sequence's output, and the state [value heads, key dim, value dim] after it.

    At each token the state S decays, gains k (beta (v - k S)) as an outer product, and gives q S.
    Within a chunk of tokens, those corrections solve one triangular system.
    Each head of Q and K has a length of 1.
    """
    repeats, dtype = v.shape[1] // q.shape[1], v.dtype
    q, k = (x.float().repeat_interleave(repeats, dim=1) for x in (q, k))
    inputs = q * q.shape[2] ** -0.5, k, v, log_decay[..., None], beta[..., None]
    chunks = (x.float().transpose(0, 1).split(CHUNK_TOKENS, dim=1) for x in inputs)
    outputs = []
    for queries, keys, values, logs, strength in zip(*chunks, strict=True):
        total = logs.cumsum(dim=1)
        count = total.shape[1]
        later = torch.ones(count, count, dtype=torch.bool, device=v.device).triu(1)
        decay = (total - total.mT).masked_fill(later, -inf).exp()
        errors = strength * (values - total.exp() * keys @ state)
        system = strength * (keys @ keys.mT) * decay
        writes = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
        outputs.append(total.exp() * queries @ state + (queries @ keys.mT * decay) @ writes)
        state = total[:, -1:].exp() * state + (keys * (total[:, -1:] - total).exp()).mT @ writes
    return torch.cat(outputs, dim=1).transpose(0, 1).to(dtype), state


def _scan_torch(
    inputs: Inputs, sequences: Sequences, states: Tensor | None, keeps_states: bool
) -> tuple[Tensor, Tensor]:
    if states is None:
        shape = len(sequences.ends) - 1, inputs.v.shape[1], inputs.k.shape[2], inputs.v.shape[2]
        states = inputs.v.new_zeros(shape, dtype=torch.float32)
    lengths = [end - start for start, end in pairwise(sequences.ends)]
    each = map(delta_rule_one, *(x.split(lengths) for x in inputs), states)
    outputs, last_states = zip(*each, strict=True)
    return torch.cat(outputs), torch.stack(last_states)


@lru_cache(maxsize=64)
def _on_host(ends: tuple[int, ...]) -> Tensor:
    """Return the same tensor to every layer, as fla-core caches its tables by that identity."""
    return torch.tensor(ends)


def _scan_fla(
    inputs: Inputs, sequences: Sequences, states: Tensor | None, keeps_states: bool
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, last_states = chunk_gated_delta_rule(
        *(x[None] for x in inputs),
        initial_state=states,
        output_final_state=keeps_states,
        cu_seqlens=sequences.cu_seqlens,
        cu_seqlens_cpu=_on_host(tuple(sequences.ends)),
    )
    return output.squeeze(0), last_states


def delta_rule(inputs: Inputs, runs: Sequences, prefixes: Prefixes | None) -> Tensor:
    """Return each token's output. A run starts from the state after its prefix.

    A first, small pass finds those states. All runs then go through the kernels together, as they
    are packed. That repeats each prefix once, however many runs share it.
    """
    scan = _scan_fla if inputs.q.is_cuda else _scan_torch
    states = None
    if prefixes:
        k, v, log_decay, beta = (x.index_select(0, prefixes.rows) for x in inputs[1:])
        of_prefixes = Inputs(k.detach(), k, v, log_decay, beta)  # Queries change no state.
        _, after = scan(of_prefixes, prefixes.sequences, None, True)
        states = torch.cat([torch.zeros_like(after[:1]), after]).index_select(0, prefixes.of_runs)
    return scan(inputs, runs, states, False)[0]


def gated_norm_torch(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps) * F.silu(gate)


def gated_norm_fla(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, gate, weight, None, eps=eps)


gated_norm = by_device(cpu=gated_norm_torch, gpu=gated_norm_fla)
