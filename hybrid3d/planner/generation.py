"""Chooses the generation TP for a job that only generates."""

from contextlib import suppress
from math import prod

from hybrid3d.config import Config
from hybrid3d.config.defaults import Choices, is_left_out
from hybrid3d.errors import InputError
from hybrid3d.job.job import Job, resolve
from hybrid3d.job.layouts import GENERATION_TP
from hybrid3d.job.roles import Reader
from hybrid3d.parallel_state.cluster import Cluster
from hybrid3d.planner.kv_cache import cache_bytes_for
from hybrid3d.planner.precision import check_generation_precision

SEQUENCES = 16  # of the full length, for which the KV cache should have room at least


def plan_for_generation(config: Config, cluster: Cluster, notices: list[str], read: Reader) -> Job:
    """Return the job with the smallest TP that leaves room for a KV cache, or else the largest."""
    check_generation_precision(config.rollout, cluster.card)
    notices.extend(cluster.card.notices)
    job = resolve(config, cluster.ranks, read)
    model, rollout = job.actor.model, config.rollout
    item_bytes = 4 if config.model.dtype == "float32" else 2
    in_tower = item_bytes * model.tower.size if model.tower else 0  # TP does not split it.
    weights = item_bytes * sum(map(prod, model.shapes().values())) - in_tower
    for tp in range(2, cluster.ranks + 1) if is_left_out(config, GENERATION_TP) else ():
        size = job.generation.tp
        cache_item = rollout.cache_item_bytes(item_bytes)
        cache = cache_bytes_for(model, size, cache_item, SEQUENCES, rollout.max_model_len)
        if (
            weights / size + in_tower + cache
            <= rollout.gpu_memory_utilization * cluster.card.memory
        ):
            break
        candidate = Choices(config).config_with({GENERATION_TP: tp})
        with suppress(InputError):  # the ranks or the model cannot be split this way
            job = resolve(candidate, cluster.ranks, read)
    if is_left_out(config, GENERATION_TP) and job.generation.tp > 1:
        notices.append(f"chosen to fit the GPUs: {GENERATION_TP}={job.generation.tp}")
    return job
