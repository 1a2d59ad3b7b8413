"""Rank arithmetic: who trains which part of a model, and who generates together."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """A training layout, in Megatron's order: TP varies fastest, then DP, then PP."""

    tp: int
    dp: int
    stages: tuple[int, ...]  # layers in each pipeline stage
    chunks: int = 1  # stages per rank; with more than one, the ranks take turns (interleaving)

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

    def own_stages(self, rank: int) -> range:
        return range(self.pp_rank(rank), len(self.stages), self.pp)

    def layers(self, stage: int) -> range:
        return range(sum(self.stages[:stage]), sum(self.stages[: stage + 1]))

    def replica(self, rank: int) -> list[int]:
        """The ranks that hold one whole copy of the model, together with this one."""
        return [other for other in range(self.size) if self.dp_rank(other) == self.dp_rank(rank)]

    def __str__(self) -> str:
        stages = f" (layers {'+'.join(map(str, self.stages))})" if self.pp > 1 else ""
        return f"TP{self.tp} x PP{self.pp}{stages} x DP{self.dp}"


@dataclass(frozen=True)
class GenerationLayout:
    """Generation replicas of `tp` ranks each; the pipeline's ranks become more replicas.

    Where `tp` divides the training TP, groups are strided, so that what a rank trains lies inside
    what it generates with. Otherwise no choice gives that, and groups are neighbours.
    """

    tp: int
    training: Layout

    @property
    def stride(self) -> int:
        return self.training.tp // self.tp if self.training.tp % self.tp == 0 else 1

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
    """Layers per stage. The last stage also runs the output layer, so it never gets a spare one."""
    fixed = [count for count in (first, last) if count is not None]
    rest, free = layers - sum(fixed), pp - len(fixed)
    if free < 0 or rest < free or (free == 0 and rest):
        raise ValueError(f"{layers} layers cannot be split that way over {pp} stages")
    middle = (rest // free + (stage < rest % free) for stage in range(free))
    return tuple(count for count in (first, *middle, last) if count is not None)
