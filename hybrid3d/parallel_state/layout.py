"""Compute which rank trains which part of a model, and which ranks generate together."""

from dataclasses import dataclass
from math import lcm
from typing import NamedTuple


class Split(NamedTuple):
    """Selects part number `part` of something that is split into `parts` equal parts."""

    part: int
    parts: int


class Sharding(NamedTuple):
    """Which part a rank holds of each dense tensor, of the set of experts, and of each expert."""

    dense: Split
    experts: Split
    within_experts: Split


@dataclass(frozen=True)
class Layout:
    """Describes a training layout. As in Megatron, TP varies fastest, then DP, then PP."""

    tp: int
    dp: int
    stages: tuple[int, ...]  # This has the number of layers in each pipeline stage.
    chunks: int = 1  # Each rank has this many stages. More than one means an interleaved pipeline.
    # A stage's ranks are grouped a second time for its experts: expert TP varies fastest, then EP.
    ep: int = 1
    expert_tp: int = 1
    shards: int = 1  # Under FSDP, each parameter is sharded over this many DP ranks.

    @property
    def pp(self) -> int:
        return len(self.stages) // self.chunks

    @property
    def size(self) -> int:
        return self.tp * self.dp * self.pp

    def tp_rank(self, rank: int) -> int:
        return rank % self.tp

    def dp_rank(self, rank: int) -> int:
        return rank // self.tp % self.dp

    def pp_rank(self, rank: int) -> int:
        return rank // (self.tp * self.dp)

    def share(self, rank: int) -> "Sharding":
        """Return how TP and EP split the weights for this rank."""
        expert_rank = rank // self.expert_tp % self.ep
        return Sharding(
            Split(self.tp_rank(rank), self.tp),
            Split(expert_rank, self.ep),
            Split(rank % self.expert_tp, self.expert_tp),
        )

    def shard(self, rank: int) -> Split:
        """Return which FSDP shard of each parameter this rank holds."""
        return Split(self.dp_rank(rank) % self.shards, self.shards)

    def own_stages(self, rank: int) -> range:
        return range(self.pp_rank(rank), len(self.stages), self.pp)

    def layers(self, stage: int) -> range:
        return range(sum(self.stages[:stage]), sum(self.stages[: stage + 1]))

    def replica(self, rank: int) -> list[int]:
        """List the ranks, including this one, that together hold one whole copy of the model."""
        width, stage = lcm(self.tp * self.shards, self.ep * self.expert_tp), self.tp * self.dp
        first = rank % stage // width * width
        return [other for other in range(self.size) if first <= other % stage < first + width]

    def __str__(self) -> str:
        stages = f" (layers {'+'.join(map(str, self.stages))})" if self.pp > 1 else ""
        experts = f"; experts EP{self.ep} x TP{self.expert_tp}" * (self.ep * self.expert_tp > 1)
        return f"TP{self.tp} x PP{self.pp}{stages} x DP{self.dp}{experts}"


@dataclass(frozen=True)
class GenerationLayout:
    """Groups the training ranks into generation replicas of `tp` ranks, with no pipeline.

    Groups are strided, so that a rank's training shard lies inside its generation shard. That needs
    `tp` to divide the number of training shards. The experts' shards are tried first, since they
    are most of the weights, and then the dense tensors'. Failing both, groups are contiguous.
    """

    tp: int
    training: Layout
    whole_experts: bool = False  # If set, a rank has some whole experts, not a slice of each.

    @property
    def stride(self) -> int:
        training = self.training
        if self.whole_experts and training.ep % self.tp == 0:
            return training.expert_tp * training.ep // self.tp
        splits = [training.expert_tp] * (not self.whole_experts and self.tp > 1) + [training.tp]
        return next((split // self.tp for split in splits if split % self.tp == 0), 1)

    def share(self, rank: int) -> Sharding:
        own, whole = Split(self.tp_rank(rank), self.tp), Split(0, 1)
        return Sharding(own, own, whole) if self.whole_experts else Sharding(own, whole, own)

    @property
    def replicas(self) -> int:
        return self.training.size // self.tp

    def tp_rank(self, rank: int) -> int:
        return rank // self.stride % self.tp

    def replica_index(self, rank: int) -> int:
        return rank // (self.stride * self.tp) * self.stride + rank % self.stride

    def groups(self) -> list[list[int]]:
        groups: list[list[int]] = [[] for _ in range(self.replicas)]
        for rank in range(self.training.size):
            groups[self.replica_index(rank)].append(rank)
        return groups


def split_layers(
    layers: int, pp: int, first: int | None = None, last: int | None = None
) -> tuple[int, ...]:
    """Return the number of layers in each stage. `first` and `last` fix those of the end stages.

    Leftover layers go to the earliest stages, because the last also runs the output layer.
    """
    fixed = [count for count in (first, last) if count is not None]
    rest, free = layers - sum(fixed), pp - len(fixed)
    if free < 0 or rest < free or (free == 0 and rest):
        raise ValueError(f"{layers} layers cannot be split that way over {pp} stages")
    middle = (rest // free + (stage < rest % free) for stage in range(free))
    return tuple(count for count in (first, *middle, last) if count is not None)
