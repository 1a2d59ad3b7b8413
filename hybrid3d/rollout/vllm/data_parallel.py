"""Keeps generation replicas that share their experts in step, as vLLM's data parallelism needs.

Every forward pass of one replica sends tokens to the others' experts, so all must make it. Before
each, the replicas tell one another what they are doing, and an idle one then runs a dummy pass.
"""

from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_dp_group


class Activity(IntEnum):
    DONE = 0
    WAITING = 1  # for its agents, which may yet bring more requests
    RUNNING = 2


def busiest(own: Activity) -> Activity:
    """Return the highest activity among the replicas that share experts. A collective of theirs."""
    if (group := get_dp_group()).world_size == 1:
        return own
    dist.all_reduce(found := torch.tensor(int(own)), dist.ReduceOp.MAX, group=group.cpu_group)
    return Activity(int(found))


class AnnouncingWorker:
    """A mixin for vLLM's workers that tells the other replicas of each forward pass."""

    def execute_model(self, scheduler_output: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            busiest(Activity.RUNNING)
        return super().execute_model(scheduler_output)  # type: ignore[misc]
