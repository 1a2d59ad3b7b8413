"""Estimates a node's host memory; docs/planning.md says what is counted, and how accurately."""

from collections import Counter

from hybrid3d.job.job import Job
from hybrid3d.parallel_state.cluster import GIB, Cluster
from hybrid3d.planner import tower
from hybrid3d.planner.load import Load
from hybrid3d.planner.memory import (
    Bytes,
    item_bytes,
    model_state,
    optimizer_parameters,
    stored_activations,
)

RANK_BYTES = 4.5 * GIB  # Python with torch, CUDA, megatron-core and vLLM, and the reward's workers
TRAJECTORY_BYTES = 1500  # the facts about a response that every rank holds
OWNED_TOKEN_BYTES = 190  # a token's id, text and columns, at their peak
DISPATCHED_TOKEN_BYTES = 40  # a token's id and columns on a rank that computes on it
PENDING_TOKEN_BYTES = 26  # a token in flight, and its copy from the last finished step


def batch_bytes(job: Job, load: Load, rank: int) -> int:
    """Estimate a rank's host bytes for the responses it stores and those it runs the model on."""
    actor, trajectories = job.actor, load.prompts * load.samples
    layout, tokens = actor.layout, trajectories * load.length
    owned, dispatched = OWNED_TOKEN_BYTES, DISPATCHED_TOKEN_BYTES
    if actor.replay_routing and actor.model.moe:
        layers = {layer for stage in layout.own_stages(rank) for layer in layout.layers(stage)}
        per_layer = 2 * actor.model.moe.top_k
        owned += per_layer * len(actor.model.expert_layers)
        # A rank holds its layers' routing twice: as it has arrived, and packed.
        dispatched += 2 * per_layer * len(layers.intersection(actor.model.expert_layers))
    per_token = owned / layout.size + dispatched / layout.cp_groups
    if job.config.partial_rollouts:  # all ranks of a replica keep its unfinished responses
        ahead = job.config.trainer.v1.colocate_async.num_warmup_batches
        routing = owned - OWNED_TOKEN_BYTES
        per_token += ahead * (PENDING_TOKEN_BYTES * job.generation.tp + 2 * routing) / layout.size
    return int(trajectories * TRAJECTORY_BYTES + tokens * per_token)


def _checkpoint_bytes(job: Job, rank: int) -> int:
    """Count the fp32 copies that a rank makes of the state that it saves.

    A job with `save_freq=-1` also saves, when it is asked to stop.
    """
    shares = [optimizer_parameters(role, rank) for role in job.roles.values() if role.training]
    return 12 * sum(shares) if job.config.actor.checkpoint.async_save else 4 * max(shares)


def on_rank(job: Job, load: Load, rank: int) -> Bytes:
    """Estimate one rank's host memory at its peak, by category."""
    roles = job.roles.values()
    item = item_bytes(job)
    offloading = [role for role in roles if role.offload_activations]
    return Bytes(
        processes=int(RANK_BYTES),
        batch=batch_bytes(job, load, rank),
        images=tower.host_bytes(job, rank),
        offload=sum(model_state(item, role, rank).on_host for role in roles),
        activations=int(
            max((stored_activations(item, r, rank, load) for r in offloading), default=0)
        ),
        checkpoint=_checkpoint_bytes(job, rank),
    )


def fullest_node(job: Job, cluster: Cluster, load: Load) -> Bytes:
    """Estimate the host memory of the node that needs the most, by category.

    Only the nodes on which the first two pipeline stages and the last begin are compared.
    """
    layout, per_node = job.actor.layout, min(cluster.ranks_per_node, cluster.ranks)
    stage_size, nodes = layout.tp * layout.dp, []
    stages = {0, min(1, layout.pp - 1), layout.pp - 1}
    for first in sorted({stage * stage_size // per_node * per_node for stage in stages}):
        nodes.append(total := Bytes())
        by_stage = Counter(rank // stage_size for rank in range(first, first + per_node))
        for stage, count in by_stage.items():  # the ranks of a stage need about the same
            total.update({k: count * n for k, n in on_rank(job, load, stage * stage_size).items()})
    return max(nodes, key=Counter.total)
