"""Choose the addresses of a rank's vLLM weights, and plan the local copies that put them there.

Addresses count elements in one space: first the trainer's parameter buffers ("kept"), and then the
`LentBlock` that vLLM and training use in turn ("lent"). Every copy is a move: its source is not
needed afterwards, and its target was not needed before. So the same copies, swapped and in reverse
order, restore the training layout from any point, with no communication.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from hybrid3d.models.pieces import ParamShard, Piece, PieceIndex, StridedView

ALIGNMENT = 64  # Megatron's buffers use the same. GPU kernels are slower with less.

Located = tuple[ParamShard, int]  # This pairs a parameter with its address.


class Copy(NamedTuple):
    source: StridedView
    target: StridedView


@dataclass(frozen=True)
class Placement:
    """A rank's memory layout during generation, and the copies that produce it."""

    addresses: dict[str, int]  # This maps each generation parameter to its address.
    pieces: list[Piece]  # These are all the pieces that the rank holds while generating.
    copies: list[Copy]
    lent_weights: int  # This many elements at the start of the lent block hold weights.
    staging: int  # This many elements after those are scratch space for the copies.


def align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def after(buffer: range) -> int:
    """Return the next buffer's address. A gap keeps copies from being merged across buffers."""
    return align(buffer.stop + 1)


def copies_between(sources: PieceIndex, targets: Sequence[Piece]) -> list[Copy]:
    """List the copies that fill `targets` from `sources`.

    Copies that are adjacent in both source and target, as in a stack of experts, are merged.
    """
    copies: list[Copy] = []
    for target in targets:
        for part, source in sources.find(target.region):
            copy = Copy(source.view(part), target.view(part))
            if copies and all(map(_follows, copy, copies[-1])):
                size = copies[-1].source.rows * copies[-1].source.columns + part.size
                copy = Copy(*(StridedView(view.offset, 1, size, size) for view in copies.pop()))
            copies.append(copy)
    return copies


def _follows(view: StridedView, before: StridedView) -> bool:
    contiguous = all(each.rows == 1 or each.pitch == each.columns for each in (view, before))
    return contiguous and view.offset == before.offset + before.rows * before.columns


def place(
    training: Sequence[Located],
    generation: Sequence[ParamShard],
    kept: Sequence[range],
    bucket: int,
) -> Placement:
    """Return a placement of vLLM's weights that reuses the trainer's parameter buffers.

    `kept` has those buffers' address ranges. What does not fit in them goes into the `LentBlock`,
    which starts after the last one.
    """
    training = sorted(training, key=lambda located: located[1])
    wanted = PieceIndex(piece for param_shard in generation for piece in param_shard.pieces)
    # Each region that the rank trains but does not generate with is placed like one more parameter.
    training_only = [
        ParamShard(str(region), (region.size,), (Piece(region, 0),))
        for param_shard, _ in training
        for piece in param_shard.pieces
        for region in wanted.lacking(piece.region)
    ]
    param_shards = [*generation, *training_only]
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
    addresses, end = _assign_addresses(param_shards, same_size, origin, kept, bucket)
    moved, moved_end = _assign_addresses(param_shards, {}, origin, kept, bucket)
    if end - moved_end > sum(param_shard.size for param_shard in generation) // 200:
        addresses, end = moved, moved_end

    pieces = [
        piece
        for param_shard in param_shards
        for piece in param_shard.at(addresses[param_shard.name])
    ]
    copies, staging = _order_copies(training, PieceIndex(pieces), end)
    return Placement(
        {s.name: addresses[s.name] for s in generation}, pieces, copies, end - lent, staging
    )


def place_apart(source: PieceIndex, generation: Sequence[ParamShard], lent: int) -> Placement:
    """Return a placement of all vLLM's weights from address `lent` on, apart from the trainer's."""
    starts = list(accumulate((align(param_shard.size) for param_shard in generation), initial=lent))
    addresses = {
        param_shard.name: start for param_shard, start in zip(generation, starts, strict=False)
    }
    pieces = [
        piece for param_shard in generation for piece in param_shard.at(addresses[param_shard.name])
    ]
    return Placement(addresses, pieces, copies_between(source, pieces), starts[-1] - lent, 0)


def _assign_addresses(
    param_shards: list[ParamShard],
    fixed: dict[str, int],
    origin: dict[str, Located],
    kept: Sequence[range],
    bucket: int,
) -> tuple[dict[str, int], int]:
    """Return each parameter's address, and the end of the weights in the `LentBlock`.

    The `fixed` parameters keep their addresses. The others fill the gaps around them in the
    trainer's buffers `kept`, and what does not fit goes into the block.
    """
    taken = sorted((fixed[s.name], fixed[s.name] + s.size) for s in param_shards if s.name in fixed)
    holes = []
    for span in kept:
        start = span.start
        for low, high in [*(t for t in taken if t[0] in span), (span.stop, span.stop)]:
            if low > start:
                holes.append(range(start, low))
            start = align(high)

    def staging_risk(param_shard: ParamShard) -> int:
        """Return 0, 1 or 2 for how much scratch memory moving a parameter in place may need.

        One that is only received needs none, and a local one larger than a bucket needs the most.
        Those that score highest are the first to be left out of the trainer's buffers.
        """
        return (
            0 if param_shard.name not in origin else 1 + (origin[param_shard.name][0].size > bucket)
        )

    room = [len(hole) for hole in holes]
    # There is a list for each hole, and a last one for the lent block.
    contents: list[list[ParamShard]] = [[] for _ in range(len(holes) + 1)]
    movers = [param_shard for param_shard in param_shards if param_shard.name not in fixed]
    for param_shard in sorted(movers, key=lambda s: (staging_risk(s), -s.size)):
        size = align(param_shard.size)
        index = next((i for i, free in enumerate(room) if free >= size), len(holes))
        contents[index].append(param_shard)
        if index < len(holes):
            room[index] -= size

    addresses = dict(fixed)
    starts = [*(hole.start for hole in holes), after(kept[-1])]
    for address, inside in zip(starts, contents, strict=True):
        # Keeping the training order means that no two parameters wait for each other's memory.
        for param_shard in sorted(
            inside, key=lambda s: origin[s.name][1] if s.name in origin else -1
        ):
            addresses[param_shard.name] = address
            address += align(param_shard.size)
    return addresses, address


def _order_copies(
    training: Sequence[Located], placed: PieceIndex, staging: int
) -> tuple[list[Copy], int]:
    """Return the local copies in an order that overwrites nothing before it has been read.

    Cycles are broken through scratch memory at address `staging`. The second result is the number
    of elements that this needs.
    """

    def moves(index: int, address: int) -> list[Copy]:
        return [Copy(b, a) for a, b in copies_between(placed, training[index][0].at(address))]

    starts = [address for _, address in training]
    stops = [address + param_shard.size for param_shard, address in training]
    waits_for: dict[int, set[int]] = {}  # This maps a parameter to those that are in its way.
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
        if not ready:  # Stage one parameter to break a cycle. Usually it overlaps its own target.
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
