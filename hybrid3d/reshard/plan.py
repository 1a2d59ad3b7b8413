"""Who sends what to whom. Pure arithmetic, of which each rank does only its own part."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from hybrid3d.models.pieces import ParamShard, Region
from hybrid3d.models.shards import generation_shards, split_for_training, stage_weights
from hybrid3d.models.spec import ModelSpec
from hybrid3d.parallel_state.cluster import Cluster
from hybrid3d.parallel_state.layout import GenerationLayout, Sharding

Regions = Mapping[int, Sequence[Region]]  # by rank
Transfers = dict[tuple[int, int], list[Region]]  # by (sender, receiver), in the order sent
Distance = Callable[[int, int], Any]  # of a sender from a receiver; no two senders' are equal


class Offer(NamedTuple):
    sender: int
    region: Region
    rivals: list["Offer"]  # those that overlap it


def _offers(held: Regions) -> dict[str, list[Offer]]:
    offers: dict[str, list[Offer]] = defaultdict(list)
    for rank, regions in held.items():
        for region in regions:
            offers[region.name].append(Offer(rank, region, []))
    for same_tensor in offers.values():
        reaching: list[Offer] = []
        for offer in sorted(same_tensor, key=lambda offer: offer.region.top):
            reaching = [other for other in reaching if other.region.bottom > offer.region.top]
            for other in reaching:
                if other.region.overlap(offer.region):
                    other.rivals.append(offer)
                    offer.rivals.append(other)
            reaching.append(offer)
    return offers


def plan_transfers(held: Regions, wanted: Regions, rank: int, distance: Distance) -> Transfers:
    """What `rank` sends and receives. Each element comes once, from its nearest holder.

    Of what the other ranks want, `wanted` needs to list only tensors that `rank` has a part of.
    """
    offers = _offers(held)
    transfers: Transfers = defaultdict(list)
    own = {name: [o for o in each if o.sender == rank] for name, each in offers.items()}
    for receiver, regions in wanted.items():
        far = {sender: (sender != receiver, distance(sender, receiver)) for sender in held}
        for region in regions:
            covered = 0
            for sender, offered, rivals in (offers if receiver == rank else own)[region.name]:
                if part := offered.overlap(region):
                    parts = part.without(o.region for o in rivals if far[o.sender] < far[sender])
                    covered += sum(each.size for each in parts)
                    if parts and sender != receiver:
                        transfers[sender, receiver] += parts
            if receiver == rank and covered != region.size:
                raise ValueError(f"no rank holds all of {region}")
    return dict(transfers)


def plan_switch(
    model: ModelSpec, layout: GenerationLayout, rank: int, ranks_per_node: int
) -> Transfers:
    """`rank`'s transfers, all within its training replica, which holds everything it can want."""
    training, ranks = layout.training, layout.training.replica(rank)
    stages = [stage_weights(model, training, stage) for stage in range(len(training.stages))]
    trained = {weight.vllm for stage in training.own_stages(rank) for weight in stages[stage]}
    own_weights = [weight for weight in model.weights() if weight.vllm in trained]
    cut_stage = cache(lambda stage, share: split_for_training(model, stages[stage], share))

    def regions(param_shards: list[ParamShard]) -> list[Region]:
        return [piece.region for param_shard in param_shards for piece in param_shard.pieces]

    def held(other: int) -> Iterator[Region]:
        for stage in training.own_stages(other):
            for param_shard in cut_stage(stage, training.share(other)):
                yield from (
                    piece.region for piece in param_shard.shard(*training.shard(other)).pieces
                )

    @cache
    def wanted_of_own(share: Sharding) -> list[Region]:
        return regions(generation_shards(model, share, own_weights))

    def distance(sender: int, receiver: int) -> tuple[bool, int, int]:
        """The same node first; then the same place in its stage, which spreads the sending."""
        away = sender // ranks_per_node != receiver // ranks_per_node
        return away, (sender - receiver) % (training.tp * training.dp), sender

    wanted = {other: wanted_of_own(layout.share(other)) for other in ranks}
    wanted[rank] = regions(generation_shards(model, layout.share(rank)))
    return plan_transfers({other: list(held(other)) for other in ranks}, wanted, rank, distance)


def traffic(transfers: Transfers) -> int:
    return sum(region.size for regions in transfers.values() for region in regions)


def received(transfers: Transfers, rank: int) -> int:
    return traffic({pair: regions for pair, regions in transfers.items() if pair[1] == rank})


def least_seconds(transfers: Transfers, rank: int, cluster: Cluster, item_bytes: int) -> float:
    """What the busiest of the rank's links needs at its nominal rate."""
    elements: Counter[tuple[bool, bool]] = Counter()
    for (sender, receiver), regions in transfers.items():
        within_node = sender // cluster.ranks_per_node == receiver // cluster.ranks_per_node
        elements[within_node, sender == rank] += sum(region.size for region in regions)
    rates = {True: cluster.card.nvlink, False: cluster.card.network}
    return max((n * item_bytes / rates[near] for (near, _), n in elements.items()), default=0)


def into_rounds(transfers: Transfers, count: int) -> list[Transfers]:
    """Cut what each pair of ranks exchanges into `count` about equal parts."""
    rounds: list[Transfers] = [{} for _ in range(count)]
    for pair, regions in transfers.items():
        share = -(-sum(region.size for region in regions) // count)
        done = 0
        for region in regions:
            while region.rows:
                index, filled = divmod(done, share)
                rows = min(region.rows, -(-(share - filled) // region.columns))
                if rows == region.rows:
                    rounds[index].setdefault(pair, []).append(region)
                    done += region.size
                    break
                part = region._replace(bottom=region.top + rows)
                rounds[index].setdefault(pair, []).append(part)
                region, done = region._replace(top=part.bottom), done + part.size
    return rounds
