"""How much of a model and of a batch a rank has. Counts are of elements and tokens."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from math import ceil
from typing import NamedTuple

from hybrid3d.job.role import Budget, Role
from hybrid3d.models.pieces import PieceIndex
from hybrid3d.models.shards import cut_for_training, generation_shards
from hybrid3d.models.spec import ModelSpec, Weight
from hybrid3d.parallel_state.layout import GenerationLayout, Layout, Sharding, Split

Part = str  # of a model: "embedding", "dense" or "experts" (one layer of that kind), or "output"


class Held(NamedTuple):
    dense: int
    experts: int
    largest: int  # parameter
    largest_part: int

    @property
    def total(self) -> int:
        return self.dense + self.experts


@cache
def _weights(model: ModelSpec, part: Part) -> list[Weight]:
    if part in ("dense", "experts"):
        return list(model.layer(0 if part == "dense" else model.layers - 1))
    return [model.embedding()] if part == "embedding" else list(model.output())


def parts(model: ModelSpec, layout: Layout, stages: Sequence[int]) -> Counter[Part]:
    first, last = 0 in stages, len(layout.stages) - 1 in stages
    layers = [index for stage in stages for index in layout.layers(stage)]
    experts = sum(index in model.expert_layers for index in layers)
    ends = {"embedding": int(first or (last and model.tied)), "output": int(last)}
    return +Counter(ends | {"dense": len(layers) - experts, "experts": experts})


@cache
def _trained(model: ModelSpec, part: Part, share: Sharding) -> list[tuple[int, bool]]:
    param_shards = cut_for_training(model, weights := _weights(model, part), share)
    return [
        (param_shard.size, bool(weight.experts))
        for param_shard, weight in zip(param_shards, weights, strict=True)
    ]


def held(model: ModelSpec, layout: Layout, rank: int) -> Held:
    """Before FSDP splits it."""
    dense = experts = largest = largest_part = 0
    for part, count in parts(model, layout, layout.own_stages(rank)).items():
        sizes = _trained(model, part, layout.share(rank))
        dense += count * sum(size for size, is_expert in sizes if not is_expert)
        experts += count * sum(size for size, is_expert in sizes if is_expert)
        largest = max(largest, *(size for size, _ in sizes))
        largest_part = max(largest_part, sum(size for size, _ in sizes))
    return Held(dense, experts, largest, largest_part)


@cache
def _wanted(model: ModelSpec, part: Part, share: Sharding) -> tuple[PieceIndex, int]:
    pieces = [p for s in generation_shards(model, share, _weights(model, part)) for p in s.pieces]
    return PieceIndex(pieces), sum(piece.region.size for piece in pieces)


@cache
def _reused(
    model: ModelSpec, part: Part, training: Sharding, shard: Split, generating: Sharding
) -> int:
    param_shards = (
        s.shard(*shard) for s in cut_for_training(model, _weights(model, part), training)
    )
    wanted, _ = _wanted(model, part, generating)
    return sum(
        found.size for s in param_shards for p in s.pieces for found, _ in wanted.find(p.region)
    )


def generation_shard(model: ModelSpec, layout: GenerationLayout, rank: int) -> int:
    whole = parts(model, layout.training, range(len(layout.training.stages)))
    return sum(n * _wanted(model, part, layout.share(rank))[1] for part, n in whole.items())


def lacking(model: ModelSpec, layout: GenerationLayout, rank: int) -> int:
    """What the switch's plan has the rank receive, from one layer of each kind."""
    training = layout.training
    shares = training.share(rank), training.shard(rank), layout.share(rank)
    own = parts(model, training, training.own_stages(rank))
    reused = sum(count * _reused(model, part, *shares) for part, count in own.items())
    return generation_shard(model, layout, rank) - reused


def whole_model(model: ModelSpec) -> int:
    return held(model, Layout(1, 1, (model.layers,)), 0).total


class Load(NamedTuple):
    """A step's samples."""

    prompts: int
    samples: int  # per prompt
    prompt_tokens: int
    response_tokens: int

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.response_tokens

    def rows(self, role: Role) -> int:
        """The tokens of one group that go through the model."""
        if role.share_prompts and role.name != "reward_model":
            return self.prompt_tokens + self.samples * self.response_tokens
        return self.samples * self.length

    def micro_batches(self, role: Role, prompts: int, budget: Budget) -> tuple[int, float]:
        """How many a DP rank runs for that many prompts, and the rows of each."""
        sequences = prompts * self.samples / role.layout.dp
        rows = prompts * self.rows(role) / role.layout.dp
        if budget.sequences:
            count = ceil(sequences / budget.sequences)
        else:
            count = min(max(ceil(rows / budget.tokens), role.layout.pp), ceil(sequences))
        return count, max(rows / count, self.length)
