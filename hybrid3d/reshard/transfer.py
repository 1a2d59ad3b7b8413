"""Carry out resharding: the copies within a rank, and the buckets sent between ranks."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hybrid3d.models.pieces import PieceIndex, Region, in_a_row
from hybrid3d.reshard.memory import AddressSpace
from hybrid3d.reshard.placement import Copy, align, copies_between
from hybrid3d.reshard.plan import Transfers


class Message(NamedTuple):
    peer: int
    address: int
    size: int


class Round(NamedTuple):
    """In one round, a rank packs a bucket, exchanges one message with each peer, and unpacks."""

    pack: list[Copy]
    sends: list[Message]
    receives: list[Message]
    unpack: list[Copy]


def lay_out_rounds(
    rounds: Sequence[Transfers], rank: int, source: PieceIndex, target: PieceIndex, staging: int
) -> tuple[list[Round], int]:
    """Return this rank's copies and messages for each round, and the scratch elements they use.

    The rank sends from `source` and receives into `target`. Rounds alternate between two buckets at
    address `staging`, so that one is unpacked while the next is in flight.
    """

    def lay_out(transfers: Transfers, start: int) -> tuple[Round, int]:
        result, address = Round([], [], [], []), start
        packed: dict[tuple[Region, ...], int] = {}  # Identical messages are packed only once.
        for (sender, receiver), regions in transfers.items():
            size = sum(region.size for region in regions)
            if rank == sender and tuple(regions) in packed:
                result.sends.append(Message(receiver, packed[tuple(regions)], size))
                continue
            copies = copies_between(
                source if rank == sender else target, in_a_row(regions, address)
            )
            if rank == sender:
                packed[tuple(regions)] = address
                result.pack.extend(copies)
                result.sends.append(Message(receiver, address, size))
            else:
                result.unpack.extend(Copy(bucket, place) for place, bucket in copies)
                result.receives.append(Message(sender, address, size))
            address += align(size)
        return result, address - start

    bucket = max((lay_out(transfers, 0)[1] for transfers in rounds), default=0)
    laid_out = [lay_out(t, staging + index % 2 * bucket)[0] for index, t in enumerate(rounds)]
    return laid_out, bucket * min(2, len(rounds))


def connect_peers(transfers: Transfers, rank: int, device: torch.device) -> None:
    """Send one element between each pair of ranks in `transfers`, so that NCCL connects them.

    NCCL allocates a link's buffers at its first use, which must precede sizing the KV cache. All
    ranks of a training replica must call this.
    """
    operations = [
        dist.P2POp(dist.isend, torch.zeros(1, device=device), receiver)
        if sender == rank
        else dist.P2POp(dist.irecv, torch.zeros(1, device=device), sender)
        for sender, receiver in transfers
    ]
    for work in dist.batch_isend_irecv(operations) if operations else []:
        work.wait()


def _views(copies: Sequence[Copy], space: AddressSpace) -> list[tuple[Tensor, Tensor]]:
    return [(space.view(source), space.view(target)) for source, target in copies]


class Converter:
    """Moves a rank's own shard into the generation layout and back, even after an interruption."""

    def __init__(self, copies: Sequence[Copy], space: AddressSpace) -> None:
        self._moves = _views(copies, space)
        self._done = 0

    def to_generation(self) -> None:
        for source, target in self._moves[self._done :]:
            # A blocking copy would cast offloaded weights on the host.
            target.copy_(source, non_blocking=True)
            self._done += 1

    def to_training(self) -> None:
        for source, target in reversed(self._moves[: self._done]):
            source.copy_(target)
            self._done -= 1

    def reset(self) -> None:
        """Mark the copies as undone without copying back, for when no source was overwritten."""
        self._done = 0


class Exchange:
    """Fetches the weights that this rank lacks, and sends its own without modifying them."""

    def __init__(self, rounds: Sequence[Round], space: AddressSpace, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._timestamps: list[Any] = []

        def operations(bucket: Round) -> list[dist.P2POp]:
            return [
                dist.P2POp(operation, space.tensor(address, [size]), peer)
                for operation, messages in (
                    (dist.irecv, bucket.receives),
                    (dist.isend, bucket.sends),
                )
                for peer, address, size in messages
            ]

        self._rounds = [
            (_views(bucket.pack, space), operations(bucket), _views(bucket.unpack, space))
            for bucket in rounds
        ]

    def run(self) -> int:
        """Run all rounds and return the bytes received. All ranks of a replica must call this."""
        received, self._timestamps = 0, []
        in_flight: deque[dist.Work] = deque()
        arriving: list[tuple[Tensor, Tensor]] = []
        try:
            for pack, operations, unpack in [*self._rounds, ([], [], [])]:
                for source, target in pack:
                    target.copy_(source, non_blocking=True)
                earlier = len(in_flight)
                in_flight += dist.batch_isend_irecv(operations) if operations else []
                received += sum(op.tensor.nbytes for op in operations if op.op is dist.irecv)
                for _ in range(earlier):
                    in_flight.popleft().wait()
                for source, target in arriving:
                    target.copy_(source)
                arriving = unpack
                self._record_time()
        finally:  # After a failure, restoring the training layout reuses the staging memory.
            for work in in_flight:
                work.wait()
        return received

    def _record_time(self) -> None:
        self._timestamps.append(torch.cuda.Event(True) if self._on_gpu else time.perf_counter())
        if self._on_gpu:
            self._timestamps[-1].record()

    def slowest_bucket_ms(self) -> float:
        """Return the time of the last run's slowest round. The device must have finished it."""
        pairs = pairwise(self._timestamps)
        return max(
            (a.elapsed_time(b) if self._on_gpu else 1e3 * (b - a) for a, b in pairs), default=0
        )
