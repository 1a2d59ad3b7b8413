"""Compute which rank trains which part of a model, and which ranks generate together."""

import re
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
    """Describes a training layout. As in Megatron, TP varies fastest, then CP, DP and PP."""

    tp: int
    dp: int  # This counts CP ranks too, since they hold and update the weights as DP ranks do.
    stages: tuple[int, ...]  # This has the number of layers in each pipeline stage.
    chunks: int = 1  # Each rank has this many stages. More than one means an interleaved pipeline.
    # A stage's ranks are grouped a second time for its experts: expert TP varies fastest, then EP.
    ep: int = 1
    expert_tp: int = 1
    shards: int = 1  # Under FSDP, each parameter is sharded over this many DP ranks.
    cp: int = 1  # This many neighbouring DP ranks split the tokens of each micro-batch.

    @property
    def pp(self) -> int:
        return len(self.stages) // self.chunks

    @property
    def size(self) -> int:
        return self.tp * self.dp * self.pp

    @property
    def cp_groups(self) -> int:
        """Count the groups that run micro-batches of their own, which is DP without CP."""
        return self.dp // self.cp

    def cp_group(self, rank: int) -> int:
        return self.dp_rank(rank) // self.cp

    def own_tokens(self, rank: int) -> Split:
        """Return which run of a micro-batch's tokens CP gives to this rank."""
        return Split(self.dp_rank(rank) % self.cp, self.cp)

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
        cp = f" x CP{self.cp}" * (self.cp > 1)
        return f"TP{self.tp}{cp} x PP{self.pp}{stages} x DP{self.cp_groups}{experts}"


@dataclass(frozen=True)
class GenerationLayout:
    """Groups the training ranks into generation replicas of `tp` ranks, with no pipeline.

    Groups are strided, so that a rank's training shard lies inside its generation shard. That needs
    `tp` to divide the number of training shards. The experts' shards are tried first, since they
    are most of the weights, and then the dense tensors'. Failing both, groups are contiguous.

    With `dp` above 1, that many neighbouring replicas share out the experts, and each attends
    alone. vLLM needs contiguous groups for that.
    """

    tp: int
    training: Layout
    whole_experts: bool = False  # If set, a rank has some whole experts, not a slice of each.
    dp: int = 1

    @property
    def ep(self) -> int:
        return self.tp * self.dp if self.whole_experts else 1

    @property
    def stride(self) -> int:
        training = self.training
        if self.dp > 1:
            return 1
        if self.whole_experts and training.ep % self.tp == 0:
            return training.expert_tp * training.ep // self.tp
        splits = [training.expert_tp] * (not self.whole_experts and self.tp > 1) + [training.tp]
        return next((split // self.tp for split in splits if split % self.tp == 0), 1)

    def share(self, rank: int) -> Sharding:
        own, whole = Split(self.tp_rank(rank), self.tp), Split(0, 1)
        experts = Split(self.replica_index(rank) % self.dp * self.tp + own.part, self.ep)
        return Sharding(own, experts, whole) if self.whole_experts else Sharding(own, whole, own)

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
    layers: int,
    pp: int,
    first: int | None = None,
    last: int | None = None,
    counted_ends: tuple[bool, bool] = (False, False),
) -> tuple[int, ...]:
    """Return the number of layers in each stage. `first` and `last` fix those of the end stages.

    `counted_ends` says whether the embedding and the loss each take the place of a layer. Leftover
    layers go to the earliest stages, because the last also runs the output layer.
    """
    fixed = [count for count in (first, last) if count is not None]
    rest, free = layers + sum(counted_ends) - sum(fixed), pp - len(fixed)
    if free < 0 or rest < free or (free == 0 and rest):
        raise ValueError(f"{layers} layers cannot be split that way over {pp} stages")
    middle = (rest // free + (stage < rest % free) for stage in range(free))
    stages = [count for count in (first, *middle, last) if count is not None]
    stages[0] -= counted_ends[0]
    stages[-1] -= counted_ends[1]
    return tuple(stages)


def read_pipeline_layout(text: str, layers: int) -> tuple[int, ...]:
    """Return the layers in each stage of one of Megatron's layouts, such as `Et*3|(tt|)*29,m|L`.

    Prediction layers, written `m`, are left out, as none is trained.
    """

    def repeated(found: re.Match[str]) -> str:
        part, count = found[1] or found[2], int(found[3])
        if count > layers + 2 or len(part) * count > 4 * (layers + 2):
            raise ValueError(f"it has more than the model's {layers} layers")
        return part * count

    text = re.sub(r"()([Etm|L])\*(\d{1,9})", repeated, text.replace(",", ""))
    text = re.sub(r"\(([Etm|L]+)\)()\*(\d{1,9})", repeated, text)
    if not re.fullmatch(r"E[t|]*[m|]*L", text):
        raise ValueError("it should be E, layers as t, and L, with | between the stages")
    if text.count("t") != layers:
        raise ValueError(f"it has {text.count('t')} layers, and the model has {layers}")
    return tuple(stage.count("t") for stage in text.split("|"))
