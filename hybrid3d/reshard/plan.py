"""Plan which rank sends which weights to which. Each rank computes only its own transfers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from hybrid3d.models.pieces import ParamShard, Region
from hybrid3d.models.shards import generation_shards, split_for_training, stage_weights
from hybrid3d.models.spec import ModelSpec
from hybrid3d.parallel_state.cluster import Cluster
from hybrid3d.parallel_state.layout import GenerationLayout, Sharding

# This maps each rank to its regions.
Regions = Mapping[int, Sequence[Region]]
# This maps (sender, receiver) to regions, in the order in which they are sent.
Transfers = dict[tuple[int, int], list[Region]]
# This gives a sender's distance from a receiver. No two senders may have the same distance.
Distance = Callable[[int, int], Any]


class Offer(NamedTuple):
    """A tensor slice that one rank can send, and the other senders' slices that overlap it."""

    sender: int
    region: Region
    overlapping: list["Offer"]


def _offers(held: Regions) -> dict[str, list[Offer]]:
    offers: dict[str, list[Offer]] = defaultdict(list)
    for rank, regions in held.items():
        for region in regions:
            offers[region.name].append(Offer(rank, region, []))
    for same_tensor in offers.values():
        active: list[Offer] = []
        for offer in sorted(same_tensor, key=lambda offer: offer.region.top):
            active = [other for other in active if other.region.bottom > offer.region.top]
            for other in active:
                if other.region.overlap(offer.region):
                    other.overlapping.append(offer)
                    offer.overlapping.append(other)
            active.append(offer)
    return offers


def plan_transfers(held: Regions, wanted: Regions, rank: int, distance: Distance) -> Transfers:
    """Return the tensor slices that `rank` sends and receives, keyed by (sender, receiver).

    `held` and `wanted` give the slices that each rank has and needs. Each element comes once, from
    its nearest holder. For the other ranks, `wanted` needs to list only the tensors that `rank`
    holds a part of.
    """
    offers = _offers(held)
    transfers: Transfers = defaultdict(list)
    own = {name: [o for o in each if o.sender == rank] for name, each in offers.items()}
    for receiver, regions in wanted.items():
        distances = {sender: (sender != receiver, distance(sender, receiver)) for sender in held}
        for region in regions:
            covered = 0
            for sender, offered, overlapping in (offers if receiver == rank else own)[region.name]:
                if part := offered.overlap(region):
                    parts = part.without(
                        o.region for o in overlapping if distances[o.sender] < distances[sender]
                    )
                    covered += sum(each.size for each in parts)
                    if parts and sender != receiver:
                        transfers[sender, receiver] += parts
            if receiver == rank and covered != region.size:
                raise ValueError(f"no rank holds all of {region}")
    return dict(transfers)


def plan_switch(
    model: ModelSpec, layout: GenerationLayout, rank: int, ranks_per_node: int
) -> Transfers:
    """Return the tensor slices that `rank` sends and receives to reshard the weights for vLLM.

    All transfers stay within its training replica, whose ranks together hold the whole model.
    """
    training, ranks = layout.training, layout.training.replica(rank)
    stages = [stage_weights(model, training, stage) for stage in range(len(training.stages))]
    trained = {weight.vllm for stage in training.own_stages(rank) for weight in stages[stage]}
    own_weights = [weight for weight in model.weights() if weight.vllm in trained]
    stage_shards = cache(lambda stage, sharding: split_for_training(model, stages[stage], sharding))

    def regions(param_shards: list[ParamShard]) -> list[Region]:
        return [piece.region for param_shard in param_shards for piece in param_shard.pieces]

    def held(other: int) -> Iterator[Region]:
        for stage in training.own_stages(other):
            for param_shard in stage_shards(stage, training.share(other)):
                yield from (
                    piece.region for piece in param_shard.shard(*training.shard(other)).pieces
                )

    @cache
    def wanted_of_own(sharding: Sharding) -> list[Region]:
        return regions(generation_shards(model, sharding, own_weights))

    def distance(sender: int, receiver: int) -> tuple[bool, int, int]:
        """Prefer the same node, then the same position in a stage, which balances the senders."""
        other_node = sender // ranks_per_node != receiver // ranks_per_node
        return other_node, (sender - receiver) % (training.tp * training.dp), sender

    wanted = {other: wanted_of_own(layout.share(other)) for other in ranks}
    wanted[rank] = regions(generation_shards(model, layout.share(rank)))
    return plan_transfers({other: list(held(other)) for other in ranks}, wanted, rank, distance)


def traffic(transfers: Transfers) -> int:
    """Count the elements in all the transfers, whether sent or received."""
    return sum(region.size for regions in transfers.values() for region in regions)


def received(transfers: Transfers, rank: int) -> int:
    """Count the elements that `rank` receives."""
    return traffic({pair: regions for pair, regions in transfers.items() if pair[1] == rank})


def least_seconds(transfers: Transfers, rank: int, cluster: Cluster, item_bytes: int) -> float:
    """Return the seconds that this rank's busiest link needs at its nominal bandwidth."""
    elements: Counter[tuple[bool, bool]] = Counter()
    for (sender, receiver), regions in transfers.items():
        within_node = sender // cluster.ranks_per_node == receiver // cluster.ranks_per_node
        elements[within_node, sender == rank] += sum(region.size for region in regions)
    rates = {True: cluster.card.within_node, False: cluster.card.network}
    return max((n * item_bytes / rates[near] for (near, _), n in elements.items()), default=0)


def into_rounds(transfers: Transfers, count: int) -> list[Transfers]:
    """Split each pair of ranks' transfers into `count` rounds of about equal size."""
    rounds: list[Transfers] = [{} for _ in range(count)]
    for pair, regions in transfers.items():
        per_round = -(-sum(region.size for region in regions) // count)
        done = 0
        for region in regions:
            while region.rows:
                index, filled = divmod(done, per_round)
                rows = min(region.rows, -(-(per_round - filled) // region.columns))
                if rows == region.rows:
                    rounds[index].setdefault(pair, []).append(region)
                    done += region.size
                    break
                part = region._replace(bottom=region.top + rows)
                rounds[index].setdefault(pair, []).append(part)
                region, done = region._replace(top=part.bottom), done + part.size
    return rounds
