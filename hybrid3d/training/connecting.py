"""Runs a model's collectives at the sizes that its small warm-up pass does not reach."""

from megatron.core import parallel_state
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_from_tensor_model_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)

from hybrid3d.job.role import Role
from hybrid3d.parallel_state.connecting import messages_of_every_size
from hybrid3d.parallel_state.world import World


def connect_groups(role: Role, world: World) -> None:
    """Make NCCL allocate the buffers of Megatron's current groups. A collective.

    The warm-up pass does the rest. It sums gradients and gathers FSDP's shards at their real sizes,
    and a send of any size connects all of its peer's channels.
    """
    splitting_tokens = [parallel_state.get_tensor_model_parallel_group()]
    if role.model.moe:
        splitting_tokens.append(parallel_state.get_expert_tensor_parallel_group())
    for group in splitting_tokens:
        for message in messages_of_every_size(world, group.size()):
            reduce_from_tensor_model_parallel_region(message, group=group)
            share = reduce_scatter_to_sequence_parallel_region(message, group=group)
            gather_from_sequence_parallel_region(share, group=group)

    for message in messages_of_every_size(world, role.layout.cp):
        reduce_from_tensor_model_parallel_region(message, group=world.cp_group(role.layout))

    if role.training and role.strategy == "megatron":  # The optimizer gathers the new weights.
        sharing_weights = [parallel_state.get_data_parallel_group(with_context_parallel=True)]
        if role.model.moe:
            sharing_weights.append(parallel_state.get_expert_data_parallel_group())
        for group in sharing_weights:
            for message in messages_of_every_size(world, group.size()):
                gather_from_sequence_parallel_region(message[:1], group=group)
