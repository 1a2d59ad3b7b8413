"""Collects a job's estimates into the figures that `hybrid3d plan` prints as text or as JSON."""

from typing import Any

from hybrid3d.job.job import Job
from hybrid3d.parallel_state.cluster import Cluster
from hybrid3d.planner import sizes
from hybrid3d.planner.estimate import Estimate, advice_to_fit
from hybrid3d.planner.kv_cache import cache_bytes_for
from hybrid3d.planner.memory import item_bytes
from hybrid3d.planner.timing import switch_seconds


def figures(job: Job, cluster: Cluster, found: Estimate) -> dict[str, Any]:
    """Return a job's memory, time and resharding estimates as a dict that can be dumped as JSON."""
    model, layout, item = job.actor.model, job.actor.layout, item_bytes(job)
    ranks = layout.replica(0)
    received = item * max(sizes.lacking(model, job.generation, rank) for rank in ranks)
    smallest = min(sizes.training_parameters(model, layout, rank).total for rank in ranks)
    gathered = item * (sizes.whole_model(model) - smallest // layout.shards)
    totals = {phase: parts.total() for phase, parts in found.memory.items()}
    return {
        "fits": found.fits,
        "advice": advice_to_fit(job, cluster, found),
        "generation_groups": job.generation.groups(),
        "memory": {
            "card_bytes": int(cluster.card.memory),
            "generation_bytes": totals.pop("generation", 0),
            "training_bytes": max(totals.values()),
            "phases": found.memory,
            "kv_cache_tokens": _cached_tokens(job, found),
            "host_bytes": found.host.total(),
            "host_parts": +found.host,
            "node_bytes": int(cluster.host_memory),
        },
        "switch": {
            "bytes_received_max": received,
            "bytes_received_full_gather": gathered,
            "least_seconds": switch_seconds(layout, cluster, received),
            "least_seconds_full_gather": switch_seconds(layout, cluster, gathered),
        },
        "seconds": found.seconds | {"step": found.step_seconds},
    }


def _cached_tokens(job: Job, found: Estimate) -> int:
    """Count the tokens that the KV caches of all replicas hold, in sequences of the full length."""
    if not job.config.generates:
        return 0
    generation, length = job.generation, job.config.rollout.max_model_len
    shape = job.actor.model, generation.tp, job.config.rollout.cache_item_bytes(item_bytes(job))
    each = cache_bytes_for(*shape, 2, length) - cache_bytes_for(*shape, 1, length)
    return found.memory["generation"]["kv_cache"] // each * length * generation.replicas
