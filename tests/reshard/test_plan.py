"""Properties of the groups, the plan and the in-place moves, over shapes and layouts.

The oracle is brute force: every element of the model gets a number, and the numbers are moved.
"""

import dataclasses
from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid3d.commands.bench.workloads import SHAPES
from hybrid3d.models.families import describe
from hybrid3d.models.pieces import Piece, PieceIndex, Region
from hybrid3d.models.shards import generation_shards, training_shards
from hybrid3d.parallel_state.layout import GenerationLayout, Layout, split_layers
from hybrid3d.reshard.placement import after, align, place
from hybrid3d.reshard.plan import into_rounds, plan_switch, received, traffic
from hybrid3d.reshard.transfer import lay_out_rounds
from tests.reshard.random_jobs import jobs


def numbered(model):
    tensors, start = {}, 0
    for name, shape in model.shapes().items():
        tensors[name] = np.arange(start, start + prod(shape)).reshape(shape[0], -1)
        start += prod(shape)
    return lambda r: tensors[r.name][r.top : r.bottom, r.left : r.right].ravel()


def elements(numbers, param_shards):
    return {
        n
        for param_shard in param_shards
        for piece in param_shard.pieces
        for n in numbers(piece.region).tolist()
    }


def located(param_shards):
    """As Megatron lays them out: in reverse, each start aligned."""
    places, end = [], 0
    for param_shard in reversed(param_shards):
        places.append((param_shard, align(end)))
        end = align(end) + param_shard.size
    return places, [range(align(end))]


@settings(max_examples=60)
@given(jobs(), st.sampled_from([1, 2, 8]), st.booleans())
def test_each_rank_receives_exactly_what_it_lacks(job, ranks_per_node, fsdp):
    model, generation = job
    numbers, layout = numbered(model), generation.training
    if fsdp and layout.ep == 1 and layout.expert_tp == (layout.tp if model.moe else 1):
        layout = dataclasses.replace(layout, shards=layout.dp)
        generation = dataclasses.replace(generation, training=layout)
    held = [
        elements(numbers, [s.shard(*layout.shard(r)) for s in training_shards(model, layout, r)])
        for r in range(layout.size)
    ]
    for rank in range(layout.size):
        wanted = elements(numbers, generation_shards(model, generation.share(rank)))
        arriving = []
        for (sender, receiver), regions in plan_switch(
            model, generation, rank, ranks_per_node
        ).items():
            if receiver == rank:
                sent = [n for region in regions for n in numbers(region).tolist()]
                assert held[sender] >= set(sent)
                arriving += sent
        assert sorted(arriving) == sorted(wanted - held[rank])


def move(memory, copies):
    def cells(window):
        return (
            window.offset
            + np.arange(window.rows)[:, None] * window.pitch
            + np.arange(window.columns)
        )

    for source, target in copies:
        assert not np.intersect1d(cells(source), cells(target)).size
        memory[cells(target)] = memory[cells(source)]


@settings(max_examples=60)
@given(jobs(), st.sampled_from([300, 2000, 10**6]), st.floats(0, 1))
def test_the_switch_builds_vllms_tensors_in_place_and_comes_back(job, bucket, stop_at):
    model, generation = job
    numbers, layout = numbered(model), generation.training
    plans = {rank: plan_switch(model, generation, rank, 2) for rank in layout.replica(0)}
    count = -(-max(map(traffic, plans.values())) // bucket)
    assert all(plans[r][pair] == own[pair] for own in plans.values() for pair in own for r in pair)

    def holds(memory, places):
        pieces = [piece for param_shard, address in places for piece in param_shard.at(address)]
        return all((memory[at : at + r.size] == numbers(r)).all() for r, at in pieces)

    def undo(memory, copies):
        move(memory, [(target, source) for source, target in reversed(copies)])

    ranks = {}
    for rank in layout.replica(0):
        places, kept = located(training_shards(model, layout, rank))
        param_shards = generation_shards(model, generation.share(rank))
        placement = place(places, param_shards, kept, bucket)
        end = after(kept[0]) + placement.lent_weights
        image = PieceIndex(placement.pieces)
        rounds, staging = lay_out_rounds(into_rounds(plans[rank], count), rank, image, image, end)
        memory = np.full(end + max(staging, placement.staging), -1)
        for region, at in (
            piece for param_shard, address in places for piece in param_shard.at(address)
        ):
            memory[at : at + region.size] = numbers(region)
        interrupted = placement.copies[: int(stop_at * len(placement.copies))]
        move(memory, interrupted)
        undo(memory, interrupted)
        assert holds(memory, places)
        move(memory, placement.copies)
        ranks[rank] = memory, rounds, placement, places, param_shards, end

    for index in range(count):
        wire = {}
        for rank, (memory, rounds, *_) in ranks.items():
            move(memory, rounds[index].pack)
            wire |= {
                (rank, peer): memory[at : at + n].copy() for peer, at, n in rounds[index].sends
            }
        for rank, (memory, rounds, *_) in ranks.items():
            for peer, at, size in rounds[index].receives:
                memory[at : at + size] = wire.pop((peer, rank))
            move(memory, rounds[index].unpack)
        assert not wire

    for memory, _, placement, places, param_shards, end in ranks.values():
        memory[end:] = -1  # the KV cache
        assert holds(
            memory,
            [(param_shard, placement.addresses[param_shard.name]) for param_shard in param_shards],
        )
        spans = sorted(
            (placement.addresses[param_shard.name], param_shard.size)
            for param_shard in param_shards
        )
        assert all(
            a + size <= b for (a, size), (b, _) in zip(spans, [*spans[1:], (end, 0)], strict=True)
        )
        undo(memory, placement.copies)
        assert holds(memory, places)


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 40), st.integers(0, 40))
def test_a_piece_can_be_cut_inside_a_row(rows, columns, start, stop):
    piece = Piece(Region("w", 2, 2 + rows, 3, 3 + columns), 5)
    cells = [(r, c) for r in range(2, 2 + rows) for c in range(3, 3 + columns)]
    got = {
        at + i: (region.top + i // region.columns, region.left + i % region.columns)
        for region, at in piece.clip(start, stop)
        for i in range(region.size)
    }
    assert got == {5 + i: cell for i, cell in enumerate(cells) if start <= 5 + i < stop}


def test_senders_are_near_and_share_the_work():
    """At EP8, all eight ranks of a stage hold its dense tensors."""
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = describe(SHAPES["tiny"] | sizes | {"model_type": "qwen3_moe"})
    generation = GenerationLayout(1, Layout(1, 8, (2, 2), ep=8))

    def dense_senders(rank, ranks_per_node):
        transfers = plan_switch(model, generation, rank, ranks_per_node).items()
        dense = (pair for pair, regions in transfers if any("attn" in r.name for r in regions))
        return [sender for sender, receiver in dense if receiver == rank]

    assert [dense_senders(rank, 8) for rank in range(8)] == [[8 + rank] for rank in range(8)]
    assert dense_senders(7, 10) == [8]


def test_generation_groups_are_strided():
    generation = GenerationLayout(2, Layout(4, 1, (1, 1)))
    assert generation.groups() == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert [generation.tp_rank(rank) for rank in range(8)] == [0, 0, 1, 1, 0, 0, 1, 1]


@pytest.mark.parametrize(("ep", "expert_tp", "whole"), [(8, 1, True), (4, 2, True), (1, 8, False)])
def test_a_rank_generates_with_the_experts_that_it_trains(ep, expert_tp, whole):
    sizes = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = describe(SHAPES["tiny"] | sizes | {"model_type": "qwen3_moe"})
    generation = GenerationLayout(2, Layout(1, 8, (2, 2), ep=ep, expert_tp=expert_tp), whole)
    for rank in range(16):
        wanted = PieceIndex(
            p for s in generation_shards(model, generation.share(rank)) for p in s.pieces
        )
        trained = [
            p.region for s in training_shards(model, generation.training, rank) for p in s.pieces
        ]
        assert not any(wanted.lacking(region) for region in trained if ".experts." in region.name)


def test_stages_may_be_uneven():
    assert split_layers(30, 4) == (8, 8, 7, 7)
    assert split_layers(10, 4, first=1, last=2) == (1, 4, 3, 2)
    for arguments in (2, 3), (4, 2, 1, 1), (4, 1, 2), (4, 3, 3, 1):
        with pytest.raises(ValueError, match="cannot be split"):
            split_layers(*arguments)


@pytest.mark.parametrize("shape", ["1.5b", "7b"])
@pytest.mark.parametrize(
    ("tp", "pp", "gen_tp"), [(1, 1, 1), (2, 1, 1), (4, 1, 2), (1, 4, 1), (4, 2, 2)]
)
def test_real_shapes_fill_the_kept_memory_and_need_little_staging(shape, tp, pp, gen_tp):
    model = describe(SHAPES[shape])
    generation = GenerationLayout(gen_tp, Layout(tp, 1, split_layers(model.num_layers, pp)))
    for rank in 0, tp * pp - 1:
        places, kept = located(training_shards(model, generation.training, rank))
        param_shards = generation_shards(model, generation.share(rank))
        shard = sum(param_shard.size for param_shard in param_shards)
        placement = place(places, param_shards, kept, bucket=shard * 7 // 100)
        assert len(kept[0]) + placement.lent_weights <= 1.01 * shard
        assert placement.staging <= 0.07 * shard
    if (shape, tp, pp) == ("7b", 4, 2):
        share = received(plan_switch(model, generation, 0, 8), 0) / (2 * shard)
        assert share == pytest.approx(0.375, abs=0.001)
