"""Keeps generation replicas that share their experts in step, as vLLM's data parallelism needs.

Every forward pass of one replica sends tokens to the others' experts, so all must make it. Before
each, the replicas tell one another what they are doing, and an idle one then runs a dummy pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def _without_dummy_pass(worker: Any) -> Iterator[None]:
    """Keep a step without tokens from running the model, whichever model runner vLLM uses.

    With data parallelism, runner V1 makes a dummy pass in such a step, and runner V2 makes none.
    """
    worker.model_runner._dummy_run = lambda *_: None
    try:
        yield
    finally:
        del worker.model_runner._dummy_run


class AnnouncingWorker:
    """A mixin for vLLM's workers that tells the other replicas of each forward pass."""

    def execute_model(self, scheduler_output: Any) -> Any:
        execute = super().execute_model  # type: ignore[misc]
        if not scheduler_output.total_num_scheduled_tokens:
            with _without_dummy_pass(self):
                return execute(scheduler_output)
        busiest(Activity.RUNNING)
        return execute(scheduler_output)
