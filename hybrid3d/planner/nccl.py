"""Estimates the GPU memory that NCCL's buffers take on a rank.

The sizes are those of NCCL 2.30's source, and have not been measured here. Each process group that
is used has a communicator of its own. For collectives, that connects a rank to its neighbours on
each of several channels. For sends, and so for an all-to-all, it connects each pair of ranks.
"""

from math import ceil
from typing import NamedTuple

from hybrid3d.job.job import Job
from hybrid3d.job.role import Role
from hybrid3d.parallel_state.cluster import Cluster
from hybrid3d.parallel_state.layout import GenerationLayout

MIB = 2**20
CONNECTION_BYTES = 12 * MIB  # for one peer on one channel: 10 MiB to receive, and 2 to send
NETWORK_POOL_BYTES = 64 * MIB  # All of a communicator's sends to other nodes share this.
# From Hopper on, NVSwitch reduces too (NVLS), with this much for each of the node's ranks.
NVLS_BYTES = 32 * MIB
NVLS_CAPABILITY = (9, 0)


class Channels(NamedTuple):
    """Counts the channels of a communicator, which depend on its slowest link."""

    ring: int
    per_peer: int


ON_NVLINK = Channels(ring=24, per_peer=32)
ON_PCIE = Channels(ring=4, per_peer=2)
BETWEEN_NVLINK_NODES = Channels(ring=16, per_peer=4)


class Communicator(NamedTuple):
    """Describes one of a rank's process groups, whose `size` ranks are `stride` apart."""

    name: str
    size: int
    stride: int = 1
    collectives: bool = True
    peers: int = 0  # the ranks that this one sends to or receives from directly


def nccl_bytes(job: Job, cluster: Cluster) -> int:
    """Estimate the bytes of NCCL's buffers on a rank, which stay allocated in every phase."""
    if cluster.ranks == 1:
        return 0
    switch = switch_peers(job) if job.config.generates else 0
    total = _bytes(Communicator("world", cluster.ranks, peers=switch), cluster)
    # Models of the same parallel sizes share their groups.
    shared = set()
    for role in job.roles.values():
        layout = role.layout
        sizes = layout.tp, layout.pp, layout.chunks, layout.ep, layout.expert_tp
        shared |= {(sizes, group) for group in _model_groups(role)}
    total += sum(_bytes(group, cluster) for _, group in shared)
    if job.config.generates:
        total += sum(_bytes(group, cluster) for group in _generation_groups(job.generation))
    return total


def switch_peers(job: Job) -> int:
    """Estimate how many ranks a rank receives weights from when it switches to generation."""
    training, generation = job.actor.layout, job.generation
    parts = ceil(training.tp / generation.tp)
    if job.actor.model.moe:
        expert_tp = 1 if generation.whole_experts else generation.tp
        expert_parts = ceil(training.ep / generation.ep) * ceil(training.expert_tp / expert_tp)
        parts = max(parts, expert_parts)
    return parts * training.shards * training.pp - 1


def _model_groups(role: Role) -> list[Communicator]:
    layout = role.layout
    stage = layout.tp * layout.dp
    groups = [
        Communicator("TP", layout.tp),
        Communicator("CP", layout.cp, layout.tp, peers=layout.cp - 1),
        Communicator("PP", layout.pp, stage, collectives=False, peers=min(2, layout.pp - 1)),
    ]
    expert_ranks = layout.ep * layout.expert_tp
    if role.model.moe:
        groups += [
            Communicator("EP", layout.ep, layout.expert_tp, collectives=False, peers=layout.ep - 1),
            Communicator("expert TP", layout.expert_tp),
            Communicator("the experts' token counts", expert_ranks),
        ]
    if role.strategy == "fsdp2":
        groups.append(Communicator("FSDP's shards", layout.shards, layout.tp))
    if not role.training:
        return groups
    if role.model.tied and layout.pp > 1:
        groups.append(Communicator("the tied embedding", 2, stage * (layout.pp - 1)))
    if role.strategy == "fsdp2":
        copies = layout.dp // layout.shards
        groups.append(Communicator("FSDP's copies", copies, layout.tp * layout.shards))
        return groups
    groups.append(Communicator("DP", layout.dp, layout.tp))
    groups.append(Communicator("the gradient's norm", layout.size))
    if role.model.moe:
        groups.append(Communicator("expert DP", stage // expert_ranks, expert_ranks))
    return groups


def _generation_groups(generation: GenerationLayout) -> list[Communicator]:
    groups = [Communicator("TP", generation.tp, generation.stride)]
    if generation.dp > 1:
        groups.append(Communicator("DP", generation.dp, generation.tp))
        groups.append(Communicator("EP", generation.ep))
    return groups


def _bytes(group: Communicator, cluster: Cluster) -> int:
    """Estimate the bytes of one communicator's buffers on a rank."""
    if group.size == 1:
        return 0
    card = cluster.card
    local_ranks = min(group.size, ceil(cluster.ranks_per_node / group.stride))
    on_one_node = local_ranks == group.size
    if not card.nvlink or local_ranks == 1:
        channels = ON_PCIE
    elif on_one_node:
        channels = ON_NVLINK
    else:
        channels = BETWEEN_NVLINK_NODES

    total = min(group.peers, local_ranks - 1) * channels.per_peer * CONNECTION_BYTES
    if group.peers and not on_one_node:
        total += NETWORK_POOL_BYTES
    if group.collectives:
        neighbours = 1 if on_one_node else 2  # Across nodes, a tree is connected beside the ring.
        total += neighbours * channels.ring * CONNECTION_BYTES
        has_nvls = card.nvlink and card.capability and card.capability >= NVLS_CAPABILITY
        if has_nvls and local_ranks > 2:
            total += local_ranks * NVLS_BYTES
    return total
