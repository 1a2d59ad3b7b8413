"""NCCL must have met each of a step's collectives, at its size, before the KV cache is sized."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hybrid3d.parallel_state import connecting
from hybrid3d.parallel_state.world import World
from tests import ranks
from tests.batches import batch_of, by_hand


class LargestMessages(TorchDispatchMode):
    """Records the most bytes that each kind of collective has moved in each group on the device."""

    def __init__(self, world):
        super().__init__()
        self.host_group = world.host_group.group_name
        self.bytes = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        kinds = [kind for kind in ("allreduce", "allgather", "scatter") if kind in str(operation)]
        if operation.namespace == "c10d" and kinds:
            boxed = next(each for each in arguments if isinstance(each, torch.ScriptObject))
            group = dist.ProcessGroup.unbox(boxed)
            if group.size() > 1 and group.group_name != self.host_group:
                key = group.group_desc, group.group_name, kinds[0]
                sizes = [each.nbytes for each in tree_leaves(arguments) if torch.is_tensor(each)]
                self.bytes[key] = max(self.bytes[key], *sizes)
        return operation(*arguments, **(keywords or {}))


def messages_at_the_start_and_in_a_step(world, overrides):
    World.has_gpu_per_rank = True
    if world.device.type == "cpu":  # Larger ones would only be slow.
        connecting.MESSAGE_BYTES = [size for size in connecting.MESSAGE_BYTES if size <= 2**20]
    with LargestMessages(world) as start:
        dist.all_reduce(torch.zeros(1, device=world.device))  # as `join` does on a GPU
        engine, _ = ranks.engine_for(world, overrides)
    with LargestMessages(world) as step, engine.updating():
        engine.backward(batch_of(world, by_hand([12] * 8)), lambda output, *_: output[0].sum())
        engine.step(1e-3)
        engine.finish_param_sync()
    return start.bytes, step.bytes


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "layout", "gpu"),
    [
        ("qwen2", {"tp": 2, "cp": 2}, False),
        ("qwen3_moe", {"tp": 2}, False),
        ("qwen2", {"tp": 2, "actor__strategy": "fsdp2"}, False),
        pytest.param("qwen2", {"tp": 2}, True, marks=pytest.mark.gpu),
    ],
)
def test_no_message_of_a_step_is_larger_than_those_of_the_start(family, layout, gpu, models, job):
    overrides = job(models(family), **layout)
    for start, step in ranks.run(4, messages_at_the_start_and_in_a_step, overrides, gpu=gpu):
        assert len(step) > 3
        assert not step - start
        connected = {key[:2] for key, size in start.items() if size >= 2**20}
        assert connected <= {key[:2] for key in step}, "an idle group would waste memory"


@pytest.mark.parametrize(("device", "ranks_on_device"), [("cuda", 2), ("cpu", 1)])
def test_ranks_without_a_gpu_of_their_own_send_no_large_messages(device, ranks_on_device):
    world = replace(ranks.ALONE, device=torch.device(device), ranks_on_device=ranks_on_device)
    assert not list(connecting.messages_of_every_size(world, 2))
