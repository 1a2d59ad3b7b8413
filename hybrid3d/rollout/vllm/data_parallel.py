"""Keeps generation replicas that share their experts in step, as vLLM's data parallelism needs.

Every forward pass of one replica sends tokens to the others' experts, so all must make it. Before
each, the replicas tell one another what they are doing, and an idle one then runs a dummy pass.
If none needs vLLM's model, all replay one CUDA graph of our decode step, of the largest batch.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_dp_group
from vllm.v1.worker.gpu.dp_utils import dispatch_cg_and_sync_dp


class Activity(IntEnum):
    DONE = 0
    WAITING = 1  # for its agents, which may yet bring more requests
    OUR_STEP = 2
    VLLMS_PASS = 3


class JointPass(NamedTuple):
    """Holds the highest activity among the replicas, and their most requests in our step."""

    activity: Activity
    requests: int


def announce(activity: Activity, requests: int = 0) -> JointPass:
    """Tell the replicas that share experts what this one does next. A collective of theirs."""
    group = get_dp_group()
    if group.world_size == 1:
        return JointPass(activity, requests)
    highest = torch.tensor([activity, requests])
    dist.all_reduce(highest, dist.ReduceOp.MAX, group=group.cpu_group)
    return JointPass(Activity(int(highest[0])), int(highest[1]))


def equal_rows(rows: int) -> Tensor:
    """Return each replica's rows, for a pass in which all have these."""
    return torch.full([get_dp_group().world_size], rows, dtype=torch.int32)


def rows_beside_vllm(rows: int) -> Tensor:
    """Return each replica's rows, by joining the exchange that starts a pass of vLLM's."""
    group = get_dp_group()
    _, state = dispatch_cg_and_sync_dp(
        None, rows, rows, None, group.world_size, group.rank_in_group, need_eager=True
    )
    return state.num_tokens_across_dp


class AnnouncingWorker:
    """A mixin for vLLM's workers that tells the other replicas of vLLM's passes."""

    def execute_model(self, scheduler_output: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            announce(Activity.VLLMS_PASS)
        return super().execute_model(scheduler_output)  # type: ignore[misc]
