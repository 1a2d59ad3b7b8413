"""Properties of micro-batches."""

from itertools import pairwise, product
from unittest.mock import patch

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybrid3d.job.role import Budget
from hybrid3d.kernels import attention_tiles
from hybrid3d.parallel_state.layout import Layout
from hybrid3d.training.micro_batches import plan_micro_batches
from hybrid3d.training.packing import pack
from hybrid3d.training.sharing import Sharing, count_tokens
from tests import tiny
from tests.trees import trees


@st.composite
def batches(draw):
    """Every token has an id of its own."""
    samples, ids = [], iter(range(1, 10**6))
    for group in range(draw(st.integers(1, 5))):
        prompt = np.array([next(ids) for _ in range(draw(st.integers(1, 12)))])
        for mask in draw(st.lists(st.lists(st.booleans(), max_size=12), min_size=1, max_size=4)):
            response = np.array([next(ids) for _ in mask], int)
            samples.append(tiny.sample(group, prompt, response, mask))
    return samples


forests = st.lists(trees(), min_size=1, max_size=3)
any_batch = batches() | forests.map(lambda forest: [row for tree in forest for row in tree])
sharings = st.sampled_from(Sharing)
budgets = st.builds(Budget, st.integers(1, 80), st.none() | st.integers(1, 4))


@given(any_batch, budgets, st.integers(1, 4), st.integers(1, 3), st.integers(1, 2), sharings)
def test_ranks_get_equally_many_micro_batches_within_the_budget(
    samples, budget, dp, pp, chunks, share
):
    ranks = plan_micro_batches(samples, budget, Layout(1, dp, (1,) * pp * chunks, chunks), share)
    assert chunks == 1 or len(ranks[0]) % pp == 0
    assert len(ranks) == dp
    assert len({len(plans) for plans in ranks}) == 1
    assert ranks[0]
    plans = [plan for own in ranks for plan in own]
    placed = [branch.sample for plan in plans for branch in plan]
    assert sorted(placed) == [i for i, sample in enumerate(samples) if sample.mask.any()]
    for plan in plans:
        count = len(plan)
        if budget.sequences:
            assert count <= budget.sequences
        else:
            assert count == 1 or count_tokens(samples, plan) <= budget.tokens
        assert share is not Sharing.NONE or not any(branch.shared for branch in plan)


@given(any_batch, budgets, sharings, st.sampled_from([0, 7, 300]))
def test_each_trained_token_is_predicted_from_exactly_its_past(samples, budget, share, padding):
    pasts = [([*e.prefix, *e.ids[:t]], e.ids[t]) for e in samples for t in np.flatnonzero(e.mask)]
    first_tokens = np.cumsum([0, *(sample.mask.sum() for sample in samples)])
    seen = []
    for plan in plan_micro_batches(samples, budget, Layout(1, 1, (1,)), share)[0]:
        length = max(1, padding + count_tokens(samples, plan))
        batch = pack(samples, first_tokens, plan, length, torch.device("cpu"))
        runs, visible = batch.attention, {}
        assert len(batch.ids) == length
        assert batch.lengths.sum() == len(batch.tokens)
        keys = torch.arange(len(batch.ids)) if runs.key_rows is None else runs.key_rows
        for (start, stop), (low, high) in zip(
            pairwise(runs.query_ends), pairwise(runs.key_ends), strict=True
        ):
            assert 0 < stop - start <= runs.max_seqlen_q
            assert high - low <= runs.max_seqlen_k
            visible |= {row: keys[low : high - (stop - 1 - row)] for row in range(start, stop)}
        assert len(visible) == len(batch.ids)
        for token, row, label in zip(batch.tokens, batch.label_rows, batch.labels, strict=True):
            rows = visible[int(row)]
            assert (batch.ids[rows].tolist(), label) == pasts[token]
            assert batch.positions[rows].tolist() == list(range(len(rows)))
        seen += batch.tokens.tolist()
    assert sorted(seen) == list(range(len(pasts)))


@given(any_batch, budgets, sharings, st.sampled_from([0, 7]), st.integers(1, 4))
def test_a_recurrent_layer_gets_exactly_each_tokens_past(samples, budget, share, padding, taps):
    first_tokens = np.cumsum([0, *(sample.mask.sum() for sample in samples)])
    for plan in plan_micro_batches(samples, budget, Layout(1, 1, (1,)), share)[0]:
        length = max(1, padding + count_tokens(samples, plan))
        batch = pack(samples, first_tokens, plan, length, torch.device("cpu"), taps=taps)
        windows, runs, prefixes = batch.recurrence
        before = [[]] * (len(runs.ends) - 1)
        if prefixes:
            each = [prefixes.rows[a:b].tolist() for a, b in pairwise(prefixes.sequences.ends)]
            assert len(set(map(tuple, each))) == len(each)
            before = [[[], *each][number] for number in prefixes.of_runs]
        pasts = []
        for prefix, (start, end) in zip(before, pairwise(runs.ends), strict=True):
            pasts += [[*prefix, *range(start, row + 1)] for row in range(start, end)]
        assert windows.rows.tolist() == [([-1] * taps + past)[-taps:] for past in pasts]
        for row, (low, high) in enumerate(pairwise(windows.reader_starts)):
            assert (
                windows.readers[low:high].tolist() == np.flatnonzero(windows.rows == row).tolist()
            )
        assert len(windows.reader_starts) == length + 1
        want = [[*e.prefix, *e.ids[:t]] for e in samples for t in np.flatnonzero(e.mask)]
        for token, row in zip(batch.tokens, batch.label_rows, strict=True):
            assert batch.ids[pasts[row]].tolist() == want[token]


@given(batches(), budgets, st.integers(1, 4), st.integers(1, 3), sharings)
def test_a_whole_group_lies_in_one_micro_batch_and_in_order(samples, budget, dp, pp, share):
    samples = [sample for sample in samples if sample.num_outputs]
    groups = [sample.prefix_key[0] for sample in samples]
    ranks = plan_micro_batches(samples, budget, Layout(1, dp, (1,) * pp), share, groups)
    assert len({len(plans) for plans in ranks}) == 1
    placed = []
    for plan in (plan for own in ranks for plan in own):
        indices = [branch.sample for branch in plan]
        own_groups = {groups[index] for index in indices}
        assert indices == [index for index, group in enumerate(groups) if group in own_groups]
        roots = sum(not branch.shared for branch in plan)
        assert roots == len(indices if share is Sharing.NONE else own_groups)
        size = len(indices) if budget.sequences else count_tokens(samples, plan)
        assert len(own_groups) == 1 or size <= (budget.sequences or budget.tokens)
        placed += indices
    assert sorted(placed) == list(range(len(samples)))


def test_dp_ranks_get_equal_tokens_from_long_tailed_lengths():
    lengths = np.random.default_rng(0).lognormal(6, 1, 640).clip(1, 8000).astype(int)
    samples = [tiny.sample(i // 5, np.ones(128), np.ones(n)) for i, n in enumerate(lengths)]
    ranks = plan_micro_batches(samples, Budget(16384), Layout(1, 4, (1,)), Sharing.TREE)
    loads = [sum(count_tokens(samples, plan) for plan in own) for own in ranks]
    assert max(loads) < 1.02 * min(loads)
    assert sum(loads) > 0.8 * 16384 * sum(map(len, ranks))


@given(
    any_batch,
    st.sampled_from([0, 7]),
    st.integers(1, 5),
    st.integers(1, 3),
    st.none() | st.integers(1, 15),
)
def test_the_kernels_tiles_meet_each_query_and_visible_key_once(
    samples, padding, tile, span, window
):
    ((plan,),) = plan_micro_batches(samples, Budget(10**6), Layout(1, 1, (1,)), Sharing.TREE)
    length = max(1, padding + count_tokens(samples, plan))
    tiling, first_tokens = attention_tiles.Tiling(window), np.zeros(len(samples), int)
    with patch.multiple(attention_tiles, TILE_TOKENS=tile, QUERY_SPAN=span * tile):
        runs = pack(
            samples, first_tokens, plan, length, torch.device("cpu"), tilings=[tiling]
        ).attention
    keys = range(length) if runs.key_rows is None else runs.key_rows.tolist()
    ends, window = (
        zip(pairwise(runs.query_ends), pairwise(runs.key_ends), strict=True),
        window or length,
    )
    want = sorted(
        (query, key)
        for queries, (low, high) in ends
        for query in range(*queries)
        for key in [key for key in keys[low:high] if key <= query][-window:]
    )
    tables = runs.tiles[tiling]

    def shared_keys(low, high):
        """Each one, and the place that it would have if its sequence had no gaps."""
        if tables.shared is None:
            return [(key, None) for key in range(low, high)]
        rows = tables.shared[low:high].tolist()
        return [(key, key + gap) for first, end, gap in rows for key in range(first, end)]

    by_queries = []
    for first, start, end, *shared in tables.queries.tolist():
        for query in range(first, min(first + tile, end)):
            seen = [*shared_keys(*shared), *((key, key) for key in range(start, query + 1))]
            assert all(place in (None, query - n) for n, (_, place) in enumerate(seen[::-1]))
            by_queries += [(query, key) for key, _ in seen[-window:]]
    by_keys = [
        (query, key)
        for low, high, start, end, gap in runs.tiles[tiling].keys.tolist()
        for query, key in product(range(start, end), range(low, high)[:tile])
        if key <= query < key + gap + window
    ]
    assert sorted(by_queries) == sorted(by_keys) == want
