"""Gated DeltaNet for one new token per row: its convolution, and then its recurrence and norm."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels.convolution import L2_EPS, unit_length
from hybrid3d.kernels.decode import overlap
from hybrid3d.kernels.decode.kv_cache import Rows
from hybrid3d.kernels.decode.linear import load_sum
from hybrid3d.kernels.decode.overlap import wait_for_previous_kernel
from hybrid3d.kernels.delta_rule import gated_norm_torch
from hybrid3d.kernels.dispatch import by_device

CHANNELS_PER_PROGRAM = 256  # Each belongs to one thread, which can so shift its history in place.
REGISTERS = 128  # An SM then holds two programs of the recurrence, each with a whole state.
_L2_EPS = tl.constexpr(L2_EPS)
_LINEAR_SOFTPLUS = tl.constexpr(20.0)  # Above this, torch's softplus returns its input.


class DeltaNetWeights(NamedTuple):
    filters: Tensor  # [channels, 1, taps], whose channels are all of Q, then of K, then of V
    a_log: Tensor
    dt_bias: Tensor
    norm: Tensor
    eps: float
    # The projections' outputs are in this many groups of heads, each with its Q, K, V and Z, or
    # with its B and A.
    groups: int


class States(NamedTuple):
    """Holds vLLM's states. A request's are in the first block of its row of the block table."""

    history: Tensor  # the convolution's last inputs, [blocks, taps - 1, channels]
    recurrent: Tensor  # [blocks, value heads, value dim, key dim]


@triton.jit
def _convolve_kernel(
    qkvz, filters, lengths, requests, block_table, table_stride,
    history, history_stride, tap_stride, channel_stride, out,
    KEYS: tl.constexpr, VALUES: tl.constexpr, GROUPS: tl.constexpr, TAPS: tl.constexpr,
    CHANNELS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`KEYS` and `VALUES` are the numbers of channels that K and V have."""
    row, rows = tl.program_id(1), tl.num_programs(1)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    exists = channel < 2 * KEYS + VALUES
    used = exists & (tl.load(lengths + row) > 0)
    block = tl.load(block_table + tl.load(requests + row) * table_stride).to(tl.int64)
    stored = history + block * history_stride + channel * channel_stride
    width: tl.constexpr = 2 * KEYS + 2 * VALUES
    source = channel
    if GROUPS > 1:
        start = tl.minimum(channel // KEYS, 2) * KEYS  # of the channel's part: Q, K or V
        per_group = tl.where(channel < 2 * KEYS, KEYS, VALUES) // GROUPS
        group, in_group = (channel - start) // per_group, (channel - start) % per_group
        source = group * (width // GROUPS) + start // GROUPS + in_group
    # These are oldest first. Triton would evaluate an annotation.
    inputs = ()  # type: tuple[tl.tensor, ...]
    total = tl.zeros([CHANNELS], tl.float32)
    for tap in tl.static_range(TAPS - 1):
        inputs += (tl.load(stored + tap * tap_stride, used, 0),)
        total += inputs[tap].to(tl.float32) * tl.load(filters + channel * TAPS + tap, exists, 0)
    last_filter = tl.load(filters + channel * TAPS + TAPS - 1, exists, 0)
    wait_for_previous_kernel(PDL)
    new = load_sum(qkvz + row * width + source, used, rows * width, SPLITS)
    inputs += (new.to(history.dtype.element_ty),)
    total += inputs[TAPS - 1].to(tl.float32) * last_filter
    for tap in tl.static_range(TAPS - 1):
        tl.store(stored + tap * tap_stride, inputs[tap + 1], used)
    tl.store(out + row * (2 * KEYS + VALUES) + channel, total * tl.sigmoid(total), exists)


@triton.jit
def _recurrence_kernel(
    qkv, qkvz, ba, a_log, dt_bias, norm, eps, lengths, requests, block_table, table_stride,
    states, state_stride, out,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, SPLITS: tl.constexpr, BA_SPLITS: tl.constexpr, BA_TILE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    head, row, rows = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    key, value = tl.arange(0, K)[None, :], tl.arange(0, V)[:, None]
    used = tl.load(lengths + row) > 0
    block = tl.load(block_table + tl.load(requests + row) * table_stride).to(tl.int64)
    stored = states + block * state_stride + (head * V + value) * K + key
    state = tl.load(stored, used, 0).to(tl.float32)  # An earlier step has written it.

    # The convolution has waited for the projections, so they can be read at once.
    per_group: tl.constexpr = HEADS // GROUPS
    group, in_group = head // per_group, head % per_group
    split = tl.arange(0, BA_TILE)
    of_b = ba + (split * rows + row) * 2 * HEADS + group * 2 * per_group + in_group
    b = tl.sum(tl.load(of_b, split < BA_SPLITS, 0).to(tl.float32))
    a = tl.sum(tl.load(of_b + per_group, split < BA_SPLITS, 0).to(tl.float32))
    a += tl.load(dt_bias + head).to(tl.float32)
    softplus = tl.where(a > _LINEAR_SOFTPLUS, a, tl.log(1 + tl.exp(a)))
    state *= tl.exp(-tl.exp(tl.load(a_log + head).to(tl.float32)) * softplus)
    keys: tl.constexpr = KEY_HEADS * K
    width: tl.constexpr = 2 * keys + 2 * HEADS * V
    of_z = qkvz + row * width + (group + 1) * (width // GROUPS) - (per_group - in_group) * V
    z = load_sum(of_z + value, used, rows * width, SPLITS)
    gate = tl.load(norm + value) * z * tl.sigmoid(z)
    wait_for_previous_kernel(PDL)

    qkv += row * (2 * keys + HEADS * V)
    of_q = qkv + head // (HEADS // KEY_HEADS) * K + key
    q, k = tl.load(of_q), tl.load(of_q + keys)
    q *= tl.rsqrt((tl.sum(q * q, 1, keep_dims=True) + _L2_EPS) * K)
    k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) + _L2_EPS)
    v = tl.load(qkv + 2 * keys + head * V + value)
    state += tl.sigmoid(b) * (v - tl.sum(state * k, 1, keep_dims=True)) * k
    tl.store(stored, state, used)

    output = tl.sum(state * q, 1, keep_dims=True)
    output *= tl.rsqrt(tl.sum(output * output, 0, keep_dims=True) / V + eps)
    tl.store(out + (row * HEADS + head) * V + value, output * gate)


def _key_heads(states: States) -> int:
    _, value_heads, value_dim, key_dim = states.recurrent.shape
    return (states.history.shape[2] - value_heads * value_dim) // (2 * key_dim)


def delta_net_triton(
    qkvz: Tensor, ba: Tensor, weights: DeltaNetWeights, rows: Rows, states: States
) -> Tensor:
    """Advance each row's states, and return its gated output as [rows, value heads × value dim].

    `qkvz` and `ba` are the two projections' partial sums. A row of length 0 changes no state.
    """
    history, recurrent = states
    _, value_heads, value_dim, key_dim = recurrent.shape
    key_heads = _key_heads(states)
    splits, count, _ = qkvz.shape
    channels, _, taps = weights.filters.shape
    places = rows.lengths, rows.requests, rows.block_table, rows.block_table.stride(0)
    qkv = qkvz.new_empty(count, channels, dtype=torch.float32)
    _convolve_kernel[triton.cdiv(channels, CHANNELS_PER_PROGRAM), count](
        qkvz, weights.filters, *places, history, *history.stride(), qkv,
        key_heads * key_dim, value_heads * value_dim, weights.groups, taps, CHANNELS_PER_PROGRAM,
        splits, **overlap.options(qkv),
    )  # fmt: skip
    out = weights.norm.new_empty(count, value_heads * value_dim)
    _recurrence_kernel[value_heads, count](
        qkv, qkvz, ba, weights.a_log, weights.dt_bias, weights.norm, weights.eps, *places,
        recurrent, recurrent.stride(0), out, key_heads, value_heads, weights.groups, key_dim,
        value_dim, splits, len(ba), triton.next_power_of_2(len(ba)),
        num_warps=8, maxnreg=REGISTERS, **overlap.options(out),
    )  # fmt: skip
    return out


def delta_net_torch(
    qkvz: Tensor, ba: Tensor, weights: DeltaNetWeights, rows: Rows, states: States
) -> Tensor:
    _, value_heads, value_dim, key_dim = states.recurrent.shape
    key_heads = _key_heads(states)
    sizes = 2 * [key_heads * key_dim] + 2 * [value_heads * value_dim]
    used = rows.lengths[: qkvz.shape[1]] > 0
    blocks = rows.block_table[rows.requests[: len(used)][used], 0]

    def split(sums: Tensor, sizes: list[int]) -> list[Tensor]:
        grouped = sums.sum(0)[used].unflatten(1, (weights.groups, -1))
        return [x.flatten(1) for x in grouped.split([n // weights.groups for n in sizes], dim=2)]

    *qkv, z = split(qkvz, sizes)
    b, a = split(ba, 2 * [value_heads])
    new = torch.cat(qkv, dim=1).to(states.history.dtype)
    window = torch.cat([states.history[blocks], new[:, None]], dim=1)
    states.history[blocks] = window[:, 1:]
    q, k, v = F.silu((window.float() * weights.filters[:, 0].T).sum(1)).split(sizes[:3], dim=1)
    q, k = (unit_length(x.unflatten(1, (key_heads, 1, key_dim))) for x in (q, k))
    q, k = (x.repeat_interleave(value_heads // key_heads, dim=1) for x in (q, k))

    log_decay = -weights.a_log.float().exp() * F.softplus(a.float() + weights.dt_bias)
    state = states.recurrent[blocks] * log_decay.exp()[..., None, None]
    error = v.unflatten(1, (value_heads, value_dim, 1)) - state @ k.mT
    state += b.sigmoid()[..., None, None] * error * k
    states.recurrent[blocks] = state.to(states.recurrent.dtype)
    output = (state @ q.mT)[..., 0].to(z.dtype) * key_dim**-0.5
    out = z.new_zeros(len(used), sizes[3])
    out[used] = gated_norm_torch(output, z.view_as(output), weights.norm, weights.eps).flatten(1)
    return out


delta_net = by_device(cpu=delta_net_torch, gpu=delta_net_triton)
