"""Samples that begin alike, packed as prefix trees."""

import random
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid3d.agents.assembly import assemble
from hybrid3d.agents.loops import AgentLoopOutput
from hybrid3d.batch.sample import Sample, as_tree
from hybrid3d.batch.segments import samples_of
from hybrid3d.batch.trajectory import EpisodeFacts
from hybrid3d.batch.turn import SamplingParams, Tokens
from hybrid3d.training.sharing import Sharing, as_branches, count_tokens, depth_first, split_trees
from tests import oracle, ranks, tiny
from tests.trees import (
    LAYOUTS,
    assert_gradients_of_one_by_one,
    random_tree,
    settings_for,
    train_on,
    trees,
)


def branches_of(samples, sharing=Sharing.TREE):
    return as_branches(samples, depth_first(samples, range(len(samples))), sharing)


def distinct_starts(sequences):
    return len({tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)})


@given(trees())
def test_each_shared_token_is_computed_once(samples):
    inputs = [each.input_ids().tolist() for each in samples]
    assert count_tokens(samples, branches_of(samples)) == distinct_starts(inputs)


@given(trees(), st.integers(1, 40))
def test_a_tree_over_the_limit_is_cut_where_least_is_repeated(samples, limit):
    branches = branches_of(samples)
    inputs = [samples[each.sample].input_ids().tolist() for each in branches]
    costs = []
    for cuts in product([False, True], repeat=len(inputs) - 1):
        ends = [0, *(at for at, cut in enumerate(cuts, 1) if cut), len(inputs)]
        parts = [inputs[start:end] for start, end in pairwise(ends)]
        if all(len(part) == 1 or distinct_starts(part) <= limit for part in parts):
            costs.append(sum(map(distinct_starts, parts)))
    runs = split_trees(samples, branches, limit)
    assert all(len(run) == 1 or count_tokens(samples, run) <= limit for run in runs)
    assert sum(count_tokens(samples, run) for run in runs) == min(costs)


def test_tokens_whose_experts_differ_are_not_shared():
    first = replace(Sample.of(range(9), [0] * 8 + [1]), routing=np.zeros((8, 2, 2), np.int16))
    second = replace(first, routing=first.routing.copy())
    second.routing[5, 1, 0] = 3
    assert [each.shared for each in branches_of(as_tree([first, second]))] == [0, 5]


def sampled(context, ids):
    turn = tiny.request(context, 99)
    ones = np.ones(len(ids))
    turn.extend(Tokens(np.array(ids, np.int32), ones > 0, -ones, 0 * ones.astype(np.int32)))
    return turn


def episode(turns, responses, masks):
    made = tiny.trajectory(0, [1, 2], sampling=SamplingParams(99, 0))
    outputs = [
        AgentLoopOutput(prompt_ids=[1, 2], response_ids=ids, response_mask=mask)
        for ids, mask in zip(responses, masks, strict=True)
    ]
    segments, tree = assemble(made, outputs, turns, 99)
    made.episode = EpisodeFacts(0, {}, segments=segments, tree=tree)
    return made


def trained_ids(made):
    return [each.ids[each.mask].tolist() for each in samples_of(made)]


def test_a_sampled_token_that_branches_share_is_trained_once():
    """Another turn from the same context began with the same token, and is in no output."""
    turns = [sampled([1, 2], [5, 6]), sampled([1, 2], [5, 9])]
    turns += [sampled([1, 2, 5, 6, 3], [7]), sampled([1, 2, 5, 6, 4], [8])]
    made = episode(turns, [[5, 6, 3, 7], [5, 6, 4, 8]], [[1, 1, 0, 1]] * 2)
    assert trained_ids(made) == [[5, 6, 7], [8]]
    assert count_tokens(samples_of(made), branches_of(samples_of(made))) == 6


def test_a_turn_that_was_cut_where_another_went_on_still_counts():
    turns = [sampled([1, 2], [5, 6, 7]), sampled([1, 2], [5, 6]), sampled([1, 2, 5, 6, 7, 9], [8])]
    made = episode(turns, [[5, 6, 7], [5, 6, 7, 9, 8]], [[1, 1, 1], [1, 1, 0, 0, 1]])
    assert trained_ids(made) == [[5, 6, 7], [5, 6, 8]]


def test_layers_that_copy_a_trunk_get_only_a_few_copies_of_it():
    samples = as_tree([Sample.of([*range(800), turn, 1], [0] * 801 + [1]) for turn in range(50)])
    packed = count_tokens(samples, branches_of(samples, Sharing.TRUNK))
    assert 50 * 801 / 4 <= packed < 50 * 801 / 3


def test_two_turns_that_sampled_the_same_both_count():
    made = episode([sampled([1, 2], [5, 6]) for _ in "ab"], [[5, 6]] * 3, [[1, 1]] * 3)
    assert trained_ids(made) == [[5, 6], [5, 6]]


def test_a_groups_episodes_share_their_prompt_whichever_rank_owns_them():
    turns = [sampled([1, 2], [5, 6]), sampled([1, 2, 3], [7])]
    owned = episode(turns, [[5, 6], [3, 7]], [[1, 1], [0, 1]])
    other = episode(turns, [[5, 6], [3, 7]], [[1, 1], [0, 1]])
    other.drop_tokens()
    samples = samples_of(owned) + samples_of(other)
    assert [each.shared for each in branches_of(samples)] == [0, 2, 2, 2]


def assert_gradients_of_text(results, folder, groups, tolerance):
    model = oracle.load(folder)
    sequences = [sequence for group in groups for sequence in group]
    outputs = [oracle.log_probs_and_entropy(model, ids[:1], ids[1:]) for ids, _ in sequences]
    masks = [mask for _, mask in sequences]
    assert_gradients_of_one_by_one(results, model, outputs, masks, tolerance)


@pytest.mark.ranks
@pytest.mark.parametrize(
    "family, layout",
    [*(("gemma3_text", layout) for layout in LAYOUTS), ("qwen3_5_text", "CP2")],
)
def test_the_gradient_is_that_of_the_samples_one_by_one(family, layout, models, tmp_path):
    """Gemma has layers with and without windows. The budget splits some of the trees."""
    rng = random.Random(layout)
    groups = [random_tree(rng, size, 14, range(8, 12)) for size in (12, 1, 7, 5)]
    size, overrides = settings_for(models(family), tmp_path, layout, 48)
    results = ranks.run(size, train_on, overrides, groups)
    work = results[0][1]
    assert work.shared_tokens > (0.25 if family == "gemma3_text" else 0) * work.tokens

    assert_gradients_of_text(results, models(family), groups, 1e-4)


@pytest.mark.gpu
@pytest.mark.ranks
@pytest.mark.parametrize(
    "family, layout", [("qwen3", "1 rank"), ("gemma3_text", "1 rank"), ("qwen3", "CP2")]
)
def test_a_gpus_kernels_give_the_gradient_of_the_samples_one_by_one(
    family, layout, models, tmp_path
):
    """Branches begin inside the attention kernels' tiles, and some are several tiles long."""
    shape = tiny.GPU_SHAPE | {"num_hidden_layers": 3, "max_position_embeddings": 1024}
    folder = models(family, **shape)
    rng = random.Random(layout)
    groups = [random_tree(rng, size, 150, range(8, 80)) for size in (12, 1, 7)]
    size, overrides = settings_for(folder, tmp_path, layout, 1024)
    results = ranks.run(size, train_on, [*overrides, "data.max_length=1024"], groups, gpu=True)
    work = results[0][1]
    assert work.shared_tokens > 0.25 * work.tokens

    assert_gradients_of_text(results, folder, groups, 0.1)
