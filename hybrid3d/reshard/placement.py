"""Where a rank's generation weights go, and the local copies that take its own shard there.

Addresses count elements in one space: the kept buffers, then the lent block. Every copy is a move:
its source is dead afterwards, and its target was dead before. So the same copies, swapped and in
reverse order, restore the training layout from any point, with no communication.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from hybrid3d.models.pieces import ParamShard, Piece, PieceIndex, StridedView

ALIGNMENT = 64  # as in Megatron's buffers; GPU kernels are slower on less

Located = tuple[ParamShard, int]  # and its address


class Copy(NamedTuple):
    source: StridedView
    target: StridedView


@dataclass(frozen=True)
class Placement:
    addresses: dict[str, int]  # of each generation parameter
    pieces: list[Piece]  # all that the rank holds while generating
    copies: list[Copy]
    lent_weights: int  # elements of the lent block that hold weights
    staging: int  # elements after those that the copies pass through


def align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def after(buffer: range) -> int:
    """The next buffer's address. The gap keeps two copies from being merged across the two."""
    return align(buffer.stop + 1)


def copies_between(sources: PieceIndex, targets: Sequence[Piece]) -> list[Copy]:
    """Runs that follow each other on both sides, as a stack of experts does, become one copy."""
    copies: list[Copy] = []
    for target in targets:
        for part, source in sources.find(target.region):
            copy = Copy(source.view(part), target.view(part))
            if copies and all(map(_follows, copy, copies[-1])):
                size = copies[-1].source.rows * copies[-1].source.columns + part.size
                copy = Copy(*(StridedView(window.offset, 1, size, size) for window in copies.pop()))
            copies.append(copy)
    return copies


def _follows(window: StridedView, before: StridedView) -> bool:
    unbroken = all(each.rows == 1 or each.pitch == each.columns for each in (window, before))
    return unbroken and window.offset == before.offset + before.rows * before.columns


def place(
    training: Sequence[Located],
    generation: Sequence[ParamShard],
    kept: Sequence[range],
    bucket: int,
) -> Placement:
    """`kept`: the address ranges of the kept buffers; the lent block starts after the last."""
    training = sorted(training, key=lambda located: located[1])
    wanted = PieceIndex(piece for param_shard in generation for piece in param_shard.pieces)
    # What a rank trains but does not generate with is parked, as if it were one more parameter.
    offloaded = [
        ParamShard(str(region), (region.size,), (Piece(region, 0),))
        for param_shard, _ in training
        for piece in param_shard.pieces
        for region in wanted.lacking(piece.region)
    ]
    param_shards = [*generation, *offloaded]
    owners = PieceIndex(
        Piece(piece.region, index)
        for index, (param_shard, _) in enumerate(training)
        for piece in param_shard.pieces
    )
    origin = {
        param_shard.name: training[found.offset]
        for param_shard in param_shards
        for piece in param_shard.pieces
        for _, found in owners.find(piece.region)
    }

    # Parameters that keep their size can stay where they are, which is free. But if the others
    # grow, those that stay cut the kept memory into holes too small to fill, and all must move.
    same_size = {
        param_shard.name: origin[param_shard.name][1]
        for param_shard in generation
        if param_shard.name in origin and origin[param_shard.name][0].size == param_shard.size
    }
    lent = after(kept[-1])
    addresses, end = _assign(param_shards, same_size, origin, kept, bucket)
    moved, moved_end = _assign(param_shards, {}, origin, kept, bucket)
    if end - moved_end > sum(param_shard.size for param_shard in generation) // 200:
        addresses, end = moved, moved_end

    pieces = [
        piece
        for param_shard in param_shards
        for piece in param_shard.at(addresses[param_shard.name])
    ]
    copies, staging = _order(training, PieceIndex(pieces), end)
    return Placement(
        {s.name: addresses[s.name] for s in generation}, pieces, copies, end - lent, staging
    )


def place_apart(source: PieceIndex, generation: Sequence[ParamShard], lent: int) -> Placement:
    """All in the lent block, from address `lent` on, if the trained shards stay as they are."""
    starts = list(accumulate((align(param_shard.size) for param_shard in generation), initial=lent))
    addresses = {
        param_shard.name: start for param_shard, start in zip(generation, starts, strict=False)
    }
    pieces = [
        piece for param_shard in generation for piece in param_shard.at(addresses[param_shard.name])
    ]
    return Placement(addresses, pieces, copies_between(source, pieces), starts[-1] - lent, 0)


def _assign(
    param_shards: list[ParamShard],
    fixed: dict[str, int],
    origin: dict[str, Located],
    kept: Sequence[range],
    bucket: int,
) -> tuple[dict[str, int], int]:
    """Fill the kept memory around the fixed slots, and put the rest in the lent block."""
    taken = sorted((fixed[s.name], fixed[s.name] + s.size) for s in param_shards if s.name in fixed)
    holes = []
    for span in kept:
        start = span.start
        for low, high in [*(t for t in taken if t[0] in span), (span.stop, span.stop)]:
            if low > start:
                holes.append(range(start, low))
            start = align(high)

    def staging_risk(param_shard: ParamShard) -> int:
        """Slots that are only received never wait for a copy; huge local ones are best lent."""
        return (
            0 if param_shard.name not in origin else 1 + (origin[param_shard.name][0].size > bucket)
        )

    room = [len(hole) for hole in holes]
    contents: list[list[ParamShard]] = [
        [] for _ in range(len(holes) + 1)
    ]  # the last is the lent block
    movers = [param_shard for param_shard in param_shards if param_shard.name not in fixed]
    for param_shard in sorted(
        movers, key=lambda param_shard: (staging_risk(param_shard), -param_shard.size)
    ):
        index = next(
            (i for i, free in enumerate(room) if free >= align(param_shard.size)), len(holes)
        )
        contents[index].append(param_shard)
        if index < len(holes):
            room[index] -= align(param_shard.size)

    addresses = dict(fixed)
    starts = [*(hole.start for hole in holes), after(kept[-1])]
    for address, inside in zip(starts, contents, strict=True):
        # In their old order, two parameters never each wait for the other's place.
        for param_shard in sorted(
            inside, key=lambda s: origin[s.name][1] if s.name in origin else -1
        ):
            addresses[param_shard.name] = address
            address += align(param_shard.size)
    return addresses, address


def _order(training: Sequence[Located], image: PieceIndex, staging: int) -> tuple[list[Copy], int]:
    """Order the moves so that nothing unread is overwritten. `staging` is the bucket's address."""

    def moves(index: int, address: int) -> list[Copy]:
        return [Copy(b, a) for a, b in copies_between(image, training[index][0].at(address))]

    starts = [address for _, address in training]
    stops = [address + param_shard.size for param_shard, address in training]
    waits_for: dict[int, set[int]] = {}  # a slot, and the slots that lie where it goes
    for index, start in enumerate(starts):
        own = moves(index, start)
        if any(source != target for source, target in own):
            waits_for[index] = {
                other
                for _, (offset, rows, columns, pitch) in own
                for other in range(
                    bisect_right(stops, offset),
                    bisect_left(starts, offset + (rows - 1) * pitch + columns),
                )
            }

    copies: list[Copy] = []
    unread, staged = set(waits_for), dict[int, range]()
    peak = 0
    while waits_for:
        ready = [index for index, others in waits_for.items() if others.isdisjoint(unread)]
        for index in ready:
            copies += moves(index, staged.pop(index).start if index in staged else starts[index])
            del waits_for[index]
        unread.difference_update(ready)
        if not ready:  # a cycle, nearly always a slot that overlaps its own new place
            index = min(unread, key=lambda i: (len(waits_for[i] & unread - {i}), i))
            size = stops[index] - starts[index]
            address = max((align(span.stop) for span in staged.values()), default=staging)
            copies.append(
                Copy(StridedView(starts[index], 1, size, size), StridedView(address, 1, size, size))
            )
            staged[index] = range(address, address + size)
            unread.remove(index)
            peak = max(peak, address + size - staging)
    return copies, peak
