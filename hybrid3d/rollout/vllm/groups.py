"""Gives vLLM our process groups, in place of the contiguous ones that it would make."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager

from hybrid3d.parallel_state.connecting import messages_of_every_size
from hybrid3d.parallel_state.layout import GenerationLayout
from hybrid3d.parallel_state.store import HOST_TIMEOUT
from hybrid3d.parallel_state.world import World


def make_groups(layout: GenerationLayout, world: World, peer_access: bool) -> None:
    """Make vLLM's process groups for this layout. The first call is a collective.

    Without `peer_access`, vLLM's all-reduces go through NCCL, not through each other's memory.
    """
    if parallel_state.model_parallel_is_initialized():
        return
    local_rank = world.device.index or 0
    backend = dist.get_backend()
    parallel_state.set_custom_all_reduce(peer_access)
    if not peer_access:  # vLLM would try symmetric memory even across nodes.
        os.environ["VLLM_ALLREDUCE_USE_SYMM_MEM"] = "0"
    parallel_state.init_distributed_environment(
        world.size, world.rank, "env://", local_rank, backend
    )
    _set_timeouts(parallel_state.get_world_group(), world.timeout)

    def make(name: str, ranks: list[list[int]]) -> Any:
        group = parallel_state.init_model_parallel_group(
            ranks, local_rank, backend, group_name=name
        )
        _set_timeouts(group, world.timeout)
        return group

    alone = make("alone", [[rank] for rank in range(world.size)])
    tp = make("tp", layout.groups())
    parallel_state._TP = parallel_state._ETP = parallel_state._EP = tp
    parallel_state._PP = parallel_state._DP = parallel_state._DCP = parallel_state._PCP = alone
    if layout.dp > 1:
        ranks = torch.arange(world.size).view(-1, layout.dp, layout.tp)
        parallel_state._DP = make("dp", ranks.mT.flatten(0, 1).tolist())
        parallel_state._EP = make("ep", ranks.flatten(1).tolist())
    for group in dict.fromkeys([tp, parallel_state._DP, parallel_state._EP]):
        _connect(group, world)


def share_experts() -> None:
    """Let replicas that share experts exchange their tokens. This needs vLLM's current config."""
    if parallel_state.get_dp_group().world_size > 1:
        ep = parallel_state.get_ep_group()
        ep.device_communicator.all2all_manager = AgRsAll2AllManager(ep.cpu_group)


def _connect(group: Any, world: World) -> None:
    """Make NCCL allocate a group's buffers now, before the KV cache is sized."""
    for message in messages_of_every_size(world, group.world_size):
        group.all_reduce(message)
        group.all_gather(group.reduce_scatter(message, 0), 0)


def _set_timeouts(group: Any, timeout: timedelta) -> None:
    """Give a group the limits of our own groups. vLLM has no config yet to read them from."""
    dist.set_timeout(timeout, group.device_group)
    dist.set_timeout(HOST_TIMEOUT, group.cpu_group)


def renew_custom_all_reduce() -> None:
    """Replace the TP group's custom all-reduce, before CUDA graphs are freed. A collective.

    Its peers map the graphs' memory until it is closed, and CUDA forbids freeing mapped memory.
    """
    tp = parallel_state.get_tp_group()
    old = getattr(tp.device_communicator, "ca_comm", None)
    if old is None or old.disabled:
        return
    torch.cuda.synchronize()
    tp.barrier()  # No peer is still reading this rank's buffers.
    old.close()
    tp.barrier()
    symmetric = tp.device_communicator.symm_mem_comm
    tp.device_communicator.ca_comm = type(old)(
        tp.cpu_group, tp.device, symm_mem_enabled=bool(symmetric and not symmetric.disabled)
    )
