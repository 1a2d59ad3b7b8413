"""`hybrid3d plan`: whether a job fits, and what it will cost, from the models' configs alone."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from hybrid3d.config import load_config
from hybrid3d.errors import InputError
from hybrid3d.job.job import Job
from hybrid3d.job.roles import read_model
from hybrid3d.job.summary import summarize
from hybrid3d.models.families import describe
from hybrid3d.models.known import known_config
from hybrid3d.models.spec import Head, ModelSpec
from hybrid3d.parallel_state.cluster import CARDS, GIB, Cluster
from hybrid3d.planner import sizes
from hybrid3d.planner.memory import item_bytes
from hybrid3d.planner.search import Estimate, Search, as_overrides, cures, estimate, load_of
from hybrid3d.planner.timing import switch_seconds
from hybrid3d.terminal import print_error

COLUMNS = "weights gradients optimizer activations kv_cache reference critic reward_model other"
SHOWN, MOST_RANKS = 10, 16384


def read_offline(name: str, path: str, head: Head) -> tuple[Path, ModelSpec]:
    if not Path(path).expanduser().is_dir() and (config := known_config(path)):
        return Path(path), describe(config, head)
    return read_model(name, path, head)


def plan(options: Namespace, settings: list[str]) -> int:
    config = load_config(settings, notices := list[str]())
    per_node = options.gpus_per_node or config.trainer.n_gpus_per_node or 8
    nodes = options.nodes or config.trainer.nnodes or 1
    if nodes * per_node > MOST_RANKS:
        raise InputError(f"{nodes} nodes of {per_node} GPUs: a plan may have {MOST_RANKS} at most")
    cluster = Cluster(CARDS[options.gpu], nodes * per_node, per_node)
    load = load_of(config, options.prompt_tokens, options.response_tokens)
    search = Search(config, cluster, load, read_offline)
    ranked = search.ranked() if options.search else []
    job, chosen = (search.apply(ranked[0][0]), ranked[0][0]) if ranked else search.choose()
    found = estimate(job, cluster, load)
    result = figures(job, cluster, found) | {"chosen": as_overrides(job, chosen)}
    result["tokens_per_s_per_gpu"] = round(
        load.prompts * load.samples * load.length / found.step_seconds / cluster.ranks
    )
    if options.search:
        result["search"] = [
            {
                "overrides": as_overrides(job, each),
                "fits": its.fits,
                "peak_bytes": its.peak,
                "step_seconds": round(its.step_seconds, 2),
            }
            for each, its in ranked
        ]
    for notice in notices + job.notices():
        print_error(f"notice: {notice}")
    print(json.dumps(result) if options.json else "\n".join(_lines(job, cluster, load, result)))
    return 0


def figures(job: Job, cluster: Cluster, found: Estimate) -> dict[str, Any]:
    model, layout, item = job.actor.model, job.actor.layout, item_bytes(job)
    ranks = layout.replica(0)
    received = item * max(sizes.lacking(model, job.generation, rank) for rank in ranks)
    least_held = min(sizes.held(model, layout, rank).total for rank in ranks) // layout.shards
    gathered = item * (sizes.whole_model(model) - least_held)
    totals = {phase: parts.total() for phase, parts in found.memory.items()}
    return {
        "fits": found.fits,
        "advice": [] if found.fits else cures(job, cluster, found),
        "generation_groups": job.generation.groups(),
        "memory": {
            "card_bytes": int(cluster.card.memory),
            "generation_bytes": totals.pop("generation"),
            "training_bytes": max(totals.values()),
            "phases": found.memory,
        },
        "switch": {
            "bytes_received_max": received,
            "bytes_received_full_gather": gathered,
            "least_seconds": switch_seconds(job, cluster, received),
            "least_seconds_full_gather": switch_seconds(job, cluster, gathered),
        },
        "seconds": found.seconds | {"step": found.step_seconds},
    }


def _lines(job: Job, cluster: Cluster, load: sizes.Load, result: dict[str, Any]) -> list[str]:
    lines = summarize(job, cluster.card.name, job.config.model.dtype or "bfloat16")
    phases, switch, seconds = result["memory"]["phases"], result["switch"], result["seconds"]
    columns = [name for name in COLUMNS.split() if any(parts[name] for parts in phases.values())]
    lines += [
        "",
        f"Estimates for the fullest rank, at {load.prompt_tokens} + {load.response_tokens} tokens",
    ]
    lines.append(f"{'GiB':<18}" + "".join(f"{n:>13}" for n in [*columns, "total", "seconds"]))
    for phase, parts in phases.items():
        cells = [*(parts[name] / GIB for name in columns), parts.total() / GIB, seconds[phase]]
        lines.append(f"{phase:<18}" + "".join(f"{cell:>13.1f}" for cell in cells))
    lines += [
        "",
        f"{'switch':<14}receives {switch['bytes_received_max'] / GIB:.1f} GiB, in "
        f"{1e3 * switch['least_seconds']:.0f} ms at least; a full gather "
        f"{switch['bytes_received_full_gather'] / GIB:.1f} GiB, in "
        f"{1e3 * switch['least_seconds_full_gather']:.0f} ms",
        f"{'a step takes':<14}{seconds['step']:.1f} s, "
        f"or {result['tokens_per_s_per_gpu']:,} tokens/s per GPU",
    ]
    if result["chosen"]:
        lines.append(f"{'chosen':<14}" + f"\n{'':<14}".join(result["chosen"]))
    verdict = "fits" if result["fits"] else "DOES NOT FIT"
    lines.append(f"{verdict:<13} in {cluster.card.memory / GIB:.0f} GiB")
    lines += [f"{'':<14}{cure}" for cure in result["advice"]]
    if ranked := result.get("search"):
        fitting = sum(each["fits"] for each in ranked)
        lines += ["", f"{fitting} of {len(ranked)} legal layouts fit. The best:"]
    for each in (ranked or [])[:SHOWN]:
        cost = f"{each['step_seconds']:8.1f} s {each['peak_bytes'] / GIB:6.1f} GiB"
        lines.append(
            f"{cost}{', does not fit' * (not each['fits'])}  {' '.join(each['overrides'])}"
        )
    return lines
