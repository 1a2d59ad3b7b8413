"""Make NCCL allocate a process group's buffers before the KV cache takes the free memory.

NCCL chooses an algorithm by each message's size, and allocates its buffers at its first use. So a
collective is connected by running it once at every order of size. NCCL_RUNTIME_CONNECT=0 would
allocate them at the start too, but for every algorithm, and with a network pool of up to 512 MiB in
each communicator, even in one of a single rank.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from hybrid3d.parallel_state.world import World

MESSAGE_BYTES = [2**power for power in range(12, 29, 2)]  # from 4 KiB to 256 MiB


def messages_of_every_size(world: World, ranks: int) -> Iterator[Tensor]:
    """Yield zeros of the shape [ranks, n], for the collectives of a group of that many ranks.

    Ranks that share a GPU get none: they talk through sockets, whose buffers are on the host.
    """
    if ranks == 1 or not world.has_gpu_per_rank:
        return
    for size in MESSAGE_BYTES:
        columns = max(1, size // torch.bfloat16.itemsize // ranks)
        yield torch.zeros(ranks, columns, dtype=torch.bfloat16, device=world.device)
