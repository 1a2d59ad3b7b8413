"""Who sends what to whom. Pure arithmetic, and the same on every rank."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from hybrid3d.models.decoder import Architecture
from hybrid3d.models.pieces import Region, Slot
from hybrid3d.models.shards import generation_slots, training_slots
from hybrid3d.parallel_state.layout import GenerationLayout

Regions = Mapping[int, Sequence[Region]]  # by rank
Transfers = dict[tuple[int, int], list[Region]]  # by (sender, receiver), in the order sent


def plan_transfers(held: Regions, wanted: Regions, node_of: Callable[[int], int]) -> Transfers:
    """Each rank gets what it lacks, once: from its own node if it can, else from the idlest."""
    holders: dict[str, list[tuple[int, Region]]] = defaultdict(list)
    for rank, regions in held.items():
        for region in regions:
            holders[region.name].append((rank, region))

    sent: Counter[int] = Counter()
    transfers: Transfers = defaultdict(list)
    for receiver, regions in wanted.items():
        for region in regions:
            offers = [offer for offer in holders[region.name] if offer[1].overlap(region)]
            offers.sort(
                key=lambda o: (o[0] != receiver, node_of(o[0]) != node_of(receiver), sent[o[0]])
            )
            lacking = [region]
            for sender, offer in offers:
                parts = [part for gap in lacking if (part := gap.overlap(offer))]
                lacking = [rest for gap in lacking for rest in gap.without([offer])]
                if parts and sender != receiver:
                    transfers[sender, receiver] += parts
                    sent[sender] += sum(part.size for part in parts)
            if lacking:
                raise ValueError(f"no rank holds {lacking[0]}")
    return dict(transfers)


def plan_switch(
    model: Architecture, layout: GenerationLayout, rank: int, ranks_per_node: int
) -> Transfers:
    """The transfers within `rank`'s training replica, which holds everything that it can want."""

    def regions(slots: list[Slot]) -> list[Region]:
        return [piece.region for slot in slots for piece in slot.pieces]

    ranks = layout.training.replica(rank)
    shards = {
        share: regions(generation_slots(model, share)) for share in set(map(layout.share, ranks))
    }
    return plan_transfers(
        {other: regions(training_slots(model, layout.training, other)) for other in ranks},
        {other: shards[layout.share(other)] for other in ranks},
        lambda other: other // ranks_per_node,
    )


def received(transfers: Transfers) -> Counter[int]:
    """Elements received, by rank."""
    total: Counter[int] = Counter()
    for (_, receiver), regions in transfers.items():
        total[receiver] += sum(region.size for region in regions)
    return total


def into_rounds(transfers: Transfers, bucket: int) -> list[Transfers]:
    """Cut transfers into rounds in which a rank sends and receives about `bucket` elements."""
    traffic: Counter[int] = Counter()
    for pair, regions in transfers.items():
        for rank in pair:
            traffic[rank] += sum(region.size for region in regions)
    count = -(-max(traffic.values(), default=0) // bucket)
    rounds: list[Transfers] = [{} for _ in range(count)]
    for pair, regions in transfers.items():
        share = -(-sum(region.size for region in regions) // count)
        done = 0
        for region in regions:
            while region.rows:
                index, filled = divmod(done, share)
                rows = min(region.rows, -(-(share - filled) // region.columns))
                part = region._replace(bottom=region.top + rows)
                rounds[index].setdefault(pair, []).append(part)
                region, done = region._replace(top=part.bottom), done + part.size
    return rounds
