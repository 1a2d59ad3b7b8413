"""Makes the batch that a model runs on once, before vLLM starts."""

import numpy as np

from hybrid3d.batch.batch import Batch
from hybrid3d.batch.sample import Sample
from hybrid3d.job.role import Budget, Role
from hybrid3d.parallel_state.world import World
from hybrid3d.training.micro_batches import row_multiple

TUNING_SEQUENCES = 16
TUNING_LENGTH = 256
USUAL_LENGTH = 1024  # A budget in sequences is taken to allow this many tokens for each.


def warm_up_batch(role: Role, budget: Budget, world: World) -> tuple[Batch, Budget]:
    """Return a batch that makes every rank allocate what it will keep, and the budget for it.

    Each CP rank gets trained tokens, or else cuBLAS's workspace would come with the first step.
    A recurrent model gets enough to fill the GPU: fla-core tunes its kernels on their first input.
    """
    layout = role.layout
    count = 1
    length = row_multiple(layout) if layout.cp > 1 else 1
    if role.model.recurrent and world.device.type == "cuda":
        length = max(length, TUNING_LENGTH)
        room = budget.sequences * USUAL_LENGTH if budget.sequences else budget.tokens // 2
        count = min(TUNING_SEQUENCES, max(1, room // length))
    ids = np.arange(length, dtype=np.int32) % role.model.vocab_size  # which go to many experts
    mask = np.ones(length, bool)
    groups = list(range(count * layout.cp_groups))
    responses = [
        [Sample(ids[:1], length, length, prefix_key=n, ids=ids, mask=mask)] for n in groups
    ]
    return Batch(responses, groups, world), Budget(count * length)
