"""The kernels of a decode step, against plain torch. Without a GPU, Triton interprets."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hybrid3d.kernels.decode import attention, chunks, fp8, kv_cache, linear, norm
from hybrid3d.kernels.decode.attention import Scoring
from hybrid3d.kernels.decode.low_rank import LowRank
from tests.kernels.tensors import DEVICE, DTYPE, assert_near, ints, random

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BLOCK = 16


@pytest.mark.parametrize("rows", [1, 24, 64])
@pytest.mark.parametrize("width, depth", [(80, 1104), (192, 64)])
def test_partial_sums_add_up_to_the_linear_layer(rows, width, depth):
    x, weight, bias = random(rows, depth), random(width, depth) / depth**0.5, random(width)
    sums = linear.split_linear(x, weight, bias)
    assert (len(sums) > 1) == (depth > 64)
    assert_near(sums.sum(0), F.linear(x.float(), weight.float(), bias.float()), 1e-4)
    gate, up = F.linear(x.float(), weight.float()).chunk(2, 1)
    assert_near(linear.gated_linear(x, weight), F.silu(gate) * up)
    assert_near(linear.gated_linear(x, weight, None, True), F.gelu(gate, approximate="tanh") * up)


@pytest.mark.parametrize("rows, narrow_width", [(1, 32), (40, 72)])
def test_a_narrow_layer_shares_the_kernel_of_a_wide_one(rows, narrow_width):
    x, weight, bias = random(rows, 600), random(80, 600) / 25, random(80)
    narrow_weight = random(narrow_width, 600) / 25
    sums, narrow = linear.split_linears(x, weight, bias, narrow_weight)
    assert_near(sums.sum(0), F.linear(x.float(), weight.float(), bias.float()), 1e-4)
    assert_near(narrow.sum(0), F.linear(x.float(), narrow_weight.float()), 1e-4)


@pytest.mark.parametrize(
    "rows, depth, rank", [(1, 48, 1), (5, 1100, 9), (33, 200, 96), (9, 72, 200), (150, 600, 70)]
)
def test_a_linear_layer_with_an_adapter_is_the_merged_one(rows, depth, rank):
    x, weight, bias = random(rows, depth), random(140, depth) / depth**0.5, random(140)
    adapter = LowRank(random(rank, depth) / depth**0.5, random(140, rank) / rank**0.5, 1.5)
    merged = weight.float() + 1.5 * adapter.b.float() @ adapter.a.float()
    sums = linear.split_linear(x, weight, bias, adapter)
    assert_near(sums.sum(0), F.linear(x.float(), merged, bias.float()))
    gate, up = F.linear(x.float(), merged).chunk(2, 1)
    assert_near(linear.gated_linear(x, weight, adapter), F.silu(gate) * up, 1.5e-2)


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("splits, dtype", [(1, DTYPE), (3, torch.float32)])
def test_the_sum_is_added_to_the_residual_and_normed(splits, dtype, zero_centered):
    sums, residual, weight = random(splits, 5, 96, dtype=dtype), random(5, 96), random(96)
    total = sums.float().sum(0) + residual
    found = norm.add_and_norm(sums, residual, weight, 0.5, zero_centered)
    assert_near(residual, total)
    assert_near(found, F.rms_norm(total, [96], weight.float() + zero_centered, 0.5))


def test_a_blocks_output_can_have_a_norm_of_its_own_before_the_residual():
    sums, residual = 5 * random(3, 5, 96, dtype=torch.float32), random(5, 96)
    weight, post_weight = random(2, 96)
    total = F.rms_norm(sums.sum(0), [96], post_weight.float() + 1, 0.5) + residual
    found = norm.add_and_norm(sums, residual, weight, 0.5, True, post_weight)
    assert_near(residual, total)
    assert_near(found, F.rms_norm(total, [96], weight.float() + 1, 0.5))


def paged(lengths, shared, kv_heads, head_dim):
    """A cache that is NaN outside the sequences, their `Rows`, and each one's slots in it."""
    needs = [-(-length // BLOCK) for length in lengths]
    free = iter(torch.randperm(sum(needs)).tolist())
    table, slots = np.zeros((len(lengths), max(needs)), int), []
    cache = torch.full([sum(needs), BLOCK, kv_heads, 2 * head_dim], torch.nan, device=DEVICE)
    cache = cache.to(DTYPE)
    for row, (length, common) in enumerate(zip(lengths, shared, strict=True)):
        own = [next(free) for _ in range(common // BLOCK, needs[row])]
        table[row, : needs[row]] = [*table[row - 1, : common // BLOCK], *own]
        slots.append(table[row].repeat(BLOCK)[:length] * BLOCK + np.arange(length) % BLOCK)
        cache.flatten(0, 1)[slots[-1]] = random(length, kv_heads, 2 * head_dim)
    requests = np.arange(len(lengths))[::-1]
    rows = kv_cache.Rows(ints(lengths), ints(requests), ints(table[::-1]))
    return cache.transpose(1, 2), rows, slots


def rotated(x, angles):
    """Turn the leading pairs of each head as complex numbers."""
    first, second, rest = x.tensor_split([angles.shape[-1], 2 * angles.shape[-1]], -1)
    turned = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag, rest], -1)


@pytest.mark.parametrize(
    "qk_norm, shifts, rotary_dim, gates",
    [
        (None, None, 64, 0),
        ("plain", None, 64, 0),
        ("plain", [0, -9, -50, -20], 64, 0),
        ("plain", None, 32, 0),
        ("zero-centered", [0, -9, -50, -20], 16, 7),
    ],
)
def test_heads_are_rotated_and_each_key_and_value_lands_in_its_own_slot(
    qk_norm, shifts, rotary_dim, gates
):
    cache, rows, slots = paged([1, 17, 40, 32], [0] * 4, 2, 64)
    rows = rows._replace(rope_shifts=shifts and ints(shifts))
    rows.lengths[2] = 0
    by_slot = cache.transpose(1, 2).flatten(0, 1)
    before = by_slot.clone()
    sums = random(2, 4, (11 + gates) * 64, dtype=torch.float32)
    angles = random(40, rotary_dim // 2).float()
    offset = qk_norm == "zero-centered"
    weights = kv_cache.QKNorm(random(64), random(64), 0.5, offset) if qk_norm else kv_cache.QKNorm()
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(DTYPE)
    queries = kv_cache.rotate_and_store(sums, cos_sin, weights, rows, cache, None, gates)
    for row in 0, 1, 3:
        q, k, v = sums.sum(0)[row].view(-1, 64).split([7 + gates, 2, 2])
        q = q.view(7, -1)[:, :64]
        if qk_norm:
            q = F.rms_norm(q, [64], weights.q_weight.float() + offset, 0.5)
            k = F.rms_norm(k, [64], weights.k_weight.float() + offset, 0.5)
        own_angles = angles[len(slots[row]) - 1 + (shifts[row] if shifts else 0)]
        assert_near(queries[row], rotated(q, own_angles))
        assert_near(by_slot[slots[row][-1]], torch.cat([rotated(k, own_angles), v], 1))
        by_slot[slots[row][-1]] = before[slots[row][-1]]
    torch.testing.assert_close(by_slot, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("padded_rows", [8, 80])
@pytest.mark.parametrize("heads, kv_heads, head_dim", [(6, 1, 128), (2, 2, 64), (4, 1, 256)])
def test_attention_with_shared_prompts_split_sequences_and_stopped_rows(
    heads, kv_heads, head_dim, padded_rows
):
    """Row 1 has stopped, and the next two read the prompt through its block table."""
    lengths, shared = np.array([1, 170, 161, 500, 49, 60]), np.array([0, 0, 160, 160, 32, 48])
    cache, rows, slots = paged(lengths, shared, kv_heads, head_dim)
    rows.lengths[1] = 0
    limits = attention.chunk_limits(padded_rows, heads, kv_heads, head_dim)
    table, offsets = chunks.cut(lengths + 15, shared, *limits)
    assert (table[:, 1] > 1).sum() > 2 and np.diff(offsets).max() > 3
    offsets = np.pad(offsets, (0, padded_rows - 6), "edge")
    work = attention.Work(ints([len(table)]), ints(table), ints(offsets))
    queries = random(padded_rows, heads, head_dim)
    found = attention.attend(queries, cache, rows, work, Scoring(0.2)).view_as(queries)
    for row in 0, 2, 3, 4, 5:
        k, v = cache.transpose(1, 2).flatten(0, 1)[slots[row]].transpose(0, 1).float().chunk(2, 2)
        q = queries[row, :, None].float()
        want = F.scaled_dot_product_attention(q, k, v, scale=0.2, enable_gqa=True)
        assert_near(found[row], want[:, 0], 1e-2)
    assert found[1].isfinite().all() and not found[6:].any()


@pytest.mark.parametrize("heads, kv_heads, width", [(6, 1, 4), (2, 2, 3), (4, 2, 8)])
def test_a_draft_sees_the_drafts_before_it_and_none_after(heads, kv_heads, width):
    """Sequence 1 has stopped. The others' chunks were cut for 40 tokens more than they have."""
    lengths, shared = np.array([8, 170, 169, 300]), np.array([0, 0, 160, 160])
    cache, rows, slots = paged(lengths, shared, kv_heads, 64)
    own_lengths = lengths[:, None] + np.arange(1 - width, 1)
    own_lengths[1] = 0
    rows = rows._replace(
        lengths=ints(own_lengths.flatten()), requests=rows.requests.repeat_interleave(width)
    )
    limits = attention.chunk_limits(5, heads, kv_heads, 64, width)
    table, offsets = chunks.widen(chunks.cut(lengths + 40, shared, *limits), width)
    offsets = np.pad(offsets, (0, width), "edge")
    work = attention.Work(ints([len(table)]), ints(table), ints(offsets))
    queries = random(5 * width, heads, 64)
    found = attention.attend(queries, cache, rows, work, Scoring(0.2), width)
    found = found.view(5, width, heads, 64)
    for sequence in 0, 2, 3:
        cached = cache.transpose(1, 2).flatten(0, 1)[slots[sequence]]
        for index, length in enumerate(own_lengths[sequence]):
            k, v = cached[:length].transpose(0, 1).float().chunk(2, 2)
            q = queries[sequence * width + index, :, None].float()
            want = F.scaled_dot_product_attention(q, k, v, scale=0.2, enable_gqa=True)
            assert_near(found[sequence, index], want[:, 0], 1e-2)
    assert not found[1].any() and not found[4].any()


@pytest.mark.parametrize(
    "window, width, with_sinks, gated",
    [(None, 1, True, False), (None, 2, False, True), (20, 1, True, False), (150, 3, True, True)],
)
def test_attention_with_a_window_sinks_and_a_gate(window, width, with_sinks, gated):
    """Sequence 1 has stopped. vLLM has given away the slots that no window reaches."""
    lengths = np.array([8, 170, 21, 151, 400])
    cache, rows, slots = paged(lengths, [0] * 5, 2, 64)
    by_slot = cache.transpose(1, 2).flatten(0, 1)
    own_lengths = lengths[:, None] + np.arange(1 - width, 1)
    own_lengths[1] = 0
    rows = rows._replace(
        lengths=ints(own_lengths.flatten()), requests=rows.requests.repeat_interleave(width)
    )
    if window:
        for own_slots, length in zip(slots, own_lengths[:, 0], strict=True):
            by_slot[own_slots[: max(0, length - window)]] = torch.nan
    by_request = chunks.cut_windows(lengths + 40, (window or 1000) + width - 1, 100)
    table, offsets = chunks.widen(by_request, width)
    work = attention.Work(ints([len(table)]), ints(table), ints(offsets))
    queries, sinks = random(5 * width, 4, 64), 3 + random(4)
    gates = random(3, 5 * width, 9, 64, dtype=torch.float32)[:, :, 1::2]
    scoring = Scoring(0.2, window, sinks if with_sinks else None)
    inputs = queries, cache, rows, work, scoring, width, None, gates if gated else None
    found = attention.attend(*inputs).view_as(queries)
    for row, length in enumerate(own_lengths.flatten()):
        if not length:
            assert not found[row].any()
            continue
        seen = slots[row // width][max(0, length - (window or length)) : length]
        k, v = by_slot[seen].float().repeat_interleave(2, 1).chunk(2, 2)
        scores = (0.2 * torch.einsum("hd,thd->th", queries[row].float(), k)).exp()
        weights = scores / (scores.sum(0) + with_sinks * sinks.float().exp())
        want = torch.einsum("th,thd->hd", weights, v)
        assert_near(found[row], want * gates[:, row].sum(0).sigmoid() if gated else want, 1e-2)


@pytest.mark.parametrize("head_dim, rotary_dim", [(64, 64), (128, 128), (128, 64), (256, 64)])
def test_an_fp8_cache_gives_the_attention_of_the_keys_and_values_that_were_stored(
    head_dim, rotary_dim
):
    """The keys have a large mean, and values are far outside the range that a scale of 1 has."""
    torch.manual_seed(0)
    length, sizes = 40, [4, 2, 2]
    q, k, v = random(length, 8, head_dim, dtype=torch.float32).split(sizes, 1)
    mean = 30 * random(2, head_dim, dtype=torch.float32)
    k, v = k + mean, v * 1000
    hadamard = fp8.hadamard_matrix(head_dim).to(DEVICE, DTYPE)
    balance = 0.5 + torch.rand_like(mean)
    mixed = (k - mean) * balance @ hadamard.float()
    scales = fp8.scale_for(mixed), fp8.scale_for(v)
    stored = fp8.Fp8Format(mean, balance, hadamard, *scales)
    cache = torch.full([3, 2, BLOCK, 2 * head_dim], torch.nan, device=DEVICE).to(fp8.FP8)
    rows = kv_cache.Rows(ints(range(1, length + 1)), ints([0] * length), ints([[2, 0, 1]]))
    no_rope = ints([1, 0]).float().repeat_interleave(rotary_dim // 2).repeat(length, 1)
    sums = torch.cat([q, k, v], 1).flatten(1)[None]
    queries = kv_cache.rotate_and_store(sums, no_rope, kv_cache.QKNorm(), rows, cache, stored)
    table, offsets = chunks.cut(np.arange(1, length + 1), np.zeros(length, int), 1, 1)
    work = attention.Work(ints([len(table)]), ints(table), ints(offsets))
    found = attention.attend(queries, cache, rows, work, Scoring(0.1), 1, stored.value_scale)

    cached = cache.float()[[2, 0, 1]].transpose(0, 1).flatten(1, 2)[:, :length]
    keys, values = cached.chunk(2, 2)
    keys = keys * stored.key_scale
    values = values * stored.value_scale
    # The median leaves out the few numbers that Triton's interpreter rounds wrongly.
    for read, written in (keys, mixed), (values, v):
        assert (read - written.transpose(0, 1)).abs().median() < 0.04 * written.abs().median()
    keys = keys @ hadamard.float() / head_dim / balance[:, None]
    inputs = q.transpose(0, 1), keys, values
    want = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.1, enable_gqa=True)
    assert_near(found, want.transpose(0, 1).flatten(1), 0.02)


@given(
    st.lists(st.tuples(st.sampled_from([0, 16, 32, 160, 4096]), st.integers(1, 3000)), min_size=1),
    st.integers(1, 600),
    st.integers(1, 16),
)
def test_chunks_cover_each_rows_tokens_once_and_share_only_what_is_common(rows, wanted, max_rows):
    shared, own = np.array(rows).T
    shared[0] = 0
    lengths = np.maximum(shared, np.r_[shared[1:], 0]) + own
    table, offsets = chunks.cut(lengths, shared, wanted, max_rows)
    reads, results = [np.zeros(length, int) for length in lengths], []
    for first, count, start, end, index in table:
        assert count <= max_rows and (shared[first + 1 : first + count] >= end).all()
        for row in range(first, first + count):
            assert end <= lengths[row] and offsets[row] + index < offsets[row + 1]
            reads[row][start:end] += 1
            results.append(offsets[row] + index)
    assert all((each == 1).all() for each in reads)
    assert sorted(results) == list(range(offsets[-1]))
    most_chunks, most_results = chunks.upper_bounds(len(rows), wanted, max_rows)
    assert len(table) <= most_chunks and len(results) <= most_results


def test_a_groups_prompt_is_read_once_behind_a_system_prompt_that_all_share():
    shared = np.array([0, 96, 96, 96, 32, 112, 112, 112])
    table, _ = chunks.cut(np.full(8, 120), shared, 1, 16)
    assert table[table[:, 1] > 1, :4].tolist() == [[4, 4, 0, 112], [0, 4, 0, 96]]
