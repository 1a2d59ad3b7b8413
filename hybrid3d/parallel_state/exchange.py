"""Send pickled Python objects point to point, so that each rank receives only its own."""

import pickle
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")

ROUNDS = 8  # each serves an eighth of the peers, which bounds the memory of pickled copies


def exchange_objects(
    group: Any,
    rank: int,
    size: int,
    destinations: Collection[int],
    sources: Collection[int],
    make: Callable[[int], T],
) -> dict[int, T]:
    """Send `make(peer)` to each destination, and return the object from each source.

    A rank must list a source exactly if that source lists it as a destination.
    """
    received = {rank: make(rank)} if rank in destinations else {}
    for shifts in np.array_split(np.arange(1, size), ROUNDS):
        sends = []
        for peer in (peer for peer in ((rank + shifts) % size).tolist() if peer in destinations):
            data = torch.frombuffer(bytearray(pickle.dumps(make(peer), 5)), dtype=torch.uint8)
            sends += [dist.isend(part, peer, group) for part in (torch.tensor(len(data)), data)]
        peers = [peer for peer in ((rank - shifts) % size).tolist() if peer in sources]
        lengths = _receive({peer: torch.tensor(0) for peer in peers}, group)
        buffers = {peer: torch.empty(int(lengths[peer]), dtype=torch.uint8) for peer in peers}
        _receive(buffers, group)
        for peer in peers:
            received[peer] = pickle.loads(buffers.pop(peer).numpy().data)
        for work in filter(None, sends):
            work.wait()
    return received


def _receive(buffers: dict[int, torch.Tensor], group: Any) -> dict[int, torch.Tensor]:
    for work in filter(None, [dist.irecv(buffer, peer, group) for peer, buffer in buffers.items()]):
        work.wait()
    return buffers
