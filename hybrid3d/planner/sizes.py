"""Counts the elements of a model's weights that a rank trains, generates with and receives.

Equal layers are split only once and then multiplied, which keeps a search over layouts fast.
"""

from collections import Counter
from functools import cache
from typing import Literal, NamedTuple

from hybrid3d.job.role import Role
from hybrid3d.models.pieces import PieceIndex
from hybrid3d.models.shards import generation_shards, split_for_training
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.weights import Weight
from hybrid3d.parallel_state.layout import GenerationLayout, Layout, Sharding, Split

# A part of a model. An index stands for that decoder layer and for all that are equal to it.
Part = Literal["embedding", "tower", "output"] | int


class ParameterCounts(NamedTuple):
    """Counts the elements of the parameters that one rank trains."""

    dense: int
    experts: int
    largest_parameter: int
    largest_part: int  # a decoder layer, the embedding or the output
    tower: int = 0  # among the dense ones

    @property
    def total(self) -> int:
        return self.dense + self.experts


@cache
def _weights(model: ModelSpec, part: Part) -> list[Weight]:
    if isinstance(part, int):
        return list(model.layer_weights(part))
    if part == "tower":
        return list(model.tower_weights())
    return [model.embedding()] if part == "embedding" else list(model.output())


def count_parts(model: ModelSpec, layout: Layout, stages: range) -> Counter[Part]:
    """Count how often the embedding, the output and each distinct layer occur in these stages.

    The keys are "embedding", "tower", "output", and the index of the first layer of each kind.
    """
    first, last = 0 in stages, len(layout.stages) - 1 in stages
    counts: Counter[Part] = Counter()
    for stage in stages:
        layers = layout.layers(stage)
        counts.update(model.first_equal_layer[layers.start : layers.stop])
    if first or (last and model.tied):
        counts["embedding"] = 1
    if first and model.tower:
        counts["tower"] = 1
    if last:
        counts["output"] = 1
    return counts


@cache
def _training_sizes(model: ModelSpec, part: Part, sharding: Sharding) -> ParameterCounts:
    weights = _weights(model, part)
    sizes = [shard.size for shard in split_for_training(model, weights, sharding)]
    experts = sum(size for size, weight in zip(sizes, weights, strict=True) if weight.num_experts)
    return ParameterCounts(sum(sizes) - experts, experts, max(sizes), sum(sizes))


def training_parameters(model: ModelSpec, layout: Layout, rank: int) -> ParameterCounts:
    """Count the parameters that TP, PP and EP give to a rank, before FSDP splits them further."""
    sharding = layout.share(rank)
    dense = experts = largest_parameter = largest_part = tower = 0
    for part, count in count_parts(model, layout, layout.own_stages(rank)).items():
        sizes = _training_sizes(model, part, sharding)
        dense += count * sizes.dense
        experts += count * sizes.experts
        largest_parameter = max(largest_parameter, sizes.largest_parameter)
        if part == "tower":
            tower = sizes.total
        else:
            largest_part = max(largest_part, sizes.largest_part)
    return ParameterCounts(dense, experts, largest_parameter, largest_part, tower)


def updated_parameters(role: Role, rank: int) -> ParameterCounts:
    """Count those of `training_parameters` that have gradients, which under LoRA few have."""
    model = role.model
    layout = role.layout
    every = training_parameters(model, layout, rank)
    if model.lora:
        base = training_parameters(model.base, layout, rank)
        adapters = every.total - base.total
        in_tower = every.tower - base.tower
        per_layer = (adapters - in_tower) * layout.pp // model.num_layers
        on_experts = every.experts - base.experts
        return ParameterCounts(adapters - on_experts, on_experts, per_layer, per_layer, in_tower)
    if role.training and role.training.freeze_vision_tower:
        return every._replace(dense=every.dense - every.tower, tower=0)
    return every


@cache
def _generation_pieces(model: ModelSpec, part: Part, sharding: Sharding) -> tuple[PieceIndex, int]:
    """Return the slices of a layer, embedding or head that a vLLM rank needs, and their size."""
    shards = generation_shards(model, sharding, _weights(model, part))
    pieces = [piece for shard in shards for piece in shard.pieces]
    return PieceIndex(pieces), sum(piece.region.size for piece in pieces)


@cache
def _reused(
    model: ModelSpec, part: Part, training: Sharding, fsdp: Split, generation: Sharding
) -> int:
    """Count the elements of a layer, embedding or head that a rank holds in both layouts.

    Those are the training layout and vLLM's, so these elements need not be received.
    """
    shards = (s.shard(*fsdp) for s in split_for_training(model, _weights(model, part), training))
    wanted, _ = _generation_pieces(model, part, generation)
    return sum(found.size for s in shards for p in s.pieces for found, _ in wanted.find(p.region))


def generation_parameters(model: ModelSpec, layout: GenerationLayout, rank: int) -> int:
    """Count the elements of the weights that vLLM needs on a rank, leaving out padding."""
    parts = count_parts(model, layout.training, range(len(layout.training.stages)))
    sharding = layout.share(rank)
    return sum(n * _generation_pieces(model, part, sharding)[1] for part, n in parts.items())


def lacking(model: ModelSpec, layout: GenerationLayout, rank: int) -> int:
    """Count the elements that a rank must receive when it switches from training to generation."""
    training = layout.training
    shardings = training.share(rank), training.shard(rank), layout.share(rank)
    own = count_parts(model, training, training.own_stages(rank))
    reused = sum(count * _reused(model, part, *shardings) for part, count in own.items())
    return generation_parameters(model, layout, rank) - reused


def whole_model(model: ModelSpec) -> int:
    """Count the parameters of the unsharded model, including the vocabulary's padding."""
    return training_parameters(model, Layout(1, 1, (model.num_layers,)), 0).total
