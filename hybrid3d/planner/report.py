"""Implements `hybrid3d plan`, which prints whether a job fits and how long a step will take."""

import json
import os
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hybrid3d.config import load_config
from hybrid3d.config.messages import Refusals
from hybrid3d.config.programs import PROGRAMS
from hybrid3d.data import builtin
from hybrid3d.data.images import RowImages
from hybrid3d.errors import InputError
from hybrid3d.job.checks import fp8_cache_without_our_step
from hybrid3d.job.job import Job
from hybrid3d.job.lora import with_resumed_targets
from hybrid3d.job.roles import Overrides, read_model
from hybrid3d.job.summary import summarize
from hybrid3d.job.tower_choice import any_has_images, with_tower_for_data
from hybrid3d.job.vision import NO_TOWER, TOWER_KEY
from hybrid3d.models.families import describe
from hybrid3d.models.hf_config import overridden
from hybrid3d.models.known import known_config
from hybrid3d.models.spec import Head, ModelSpec
from hybrid3d.parallel_state.cluster import CARDS, GIB, OTHER_CARD, Card, Cluster
from hybrid3d.planner.estimate import estimate
from hybrid3d.planner.figures import figures
from hybrid3d.planner.load import Load, load_of
from hybrid3d.planner.memory import CATEGORIES
from hybrid3d.planner.precision import check_training_precision
from hybrid3d.planner.search import Search, as_overrides
from hybrid3d.terminal import print_error

LAYOUTS_SHOWN = 10
MAX_PLANNED_RANKS = 16384
HOST_GIB_PER_GPU = 128  # unless --host-memory says otherwise


def read_offline(name: str, path: str, head: Head, overrides: Overrides) -> tuple[Path, ModelSpec]:
    """Return a model's folder and architecture, and skip the Hub for a well-known model."""
    if not Path(path).expanduser().is_dir() and (config := known_config(path)):
        return Path(path), describe(overridden(config, overrides), head)
    return read_model(name, path, head, overrides)


def _search_local_files(notices: list[str], names: Sequence[str], reader: RowImages) -> bool:
    """Search the data files that are on this machine for images. A plan downloads no data."""
    local = [name for name in names if os.path.exists(os.path.expanduser(name))]
    if any_has_images(local, reader):
        return True
    if unseen := [name for name in names if name not in local and name not in builtin.SPLITS]:
        notices.append(
            f"{unseen[0]} was not read, so this plan is for text alone; if it has images, add "
            f"{TOWER_KEY}=true"
        )
    return False


def _card(name: str | None, gib: float | None) -> Card:
    """Return the card that --gpu and --gpu-memory describe."""
    if gib is None:
        return CARDS[name or "h100"]
    card = CARDS[name] if name else OTHER_CARD
    return card._replace(memory=gib * GIB)


def plan(options: Namespace, settings: list[str]) -> int:
    """Estimate the job that the command line describes, print the result, and return status 0."""
    config = load_config(settings, notices := list[str](), PROGRAMS[options.command])
    per_node = options.gpus_per_node or config.trainer.n_gpus_per_node or 8
    nodes = options.nodes or config.trainer.nnodes or 1
    if nodes * per_node > MAX_PLANNED_RANKS:
        raise InputError(
            f"{nodes} nodes of {per_node} GPUs: a plan may have {MAX_PLANNED_RANKS} at most"
        )
    host_memory = GIB * (options.host_memory or HOST_GIB_PER_GPU * per_node)
    cluster = Cluster(
        _card(options.gpu, options.gpu_memory), nodes * per_node, per_node, host_memory
    )
    check_training_precision(config, cluster.card)
    config = with_tower_for_data(config, read_offline, partial(_search_local_files, notices))
    config = with_resumed_targets(config)
    load = load_of(config, options.prompt_tokens, options.response_tokens, options.image_tokens)
    search = Search(config, cluster, load, read_offline)
    ranked = search.ranked() if options.search else []
    job, chosen = (search.job_with(ranked[0][0]), ranked[0][0]) if ranked else search.choose()
    Refusals(fp8_cache_without_our_step(config, job.roles, on_gpu=True)).check(config.spelt)
    if options.image_tokens and not job.actor.model.tower:
        notices.append(f"no effect ({NO_TOWER}): --image-tokens")
    found = estimate(job, cluster, load)
    result = figures(job, cluster, found) | {"chosen": as_overrides(job.roles, chosen)}
    result["tokens_per_s_per_gpu"] = round(
        load.prompts * load.samples * load.length / found.step_seconds / cluster.ranks
    )
    if options.search:
        result["search"] = [
            {
                "overrides": as_overrides(job.roles, each),
                "fits": estimated.fits,
                "peak_bytes": estimated.peak,
                "host_bytes": estimated.host.total(),
                "step_seconds": round(estimated.step_seconds, 2),
            }
            for each, estimated in ranked
        ]
    for notice in notices + job.notices():
        print_error(f"notice: {notice}")
    print(json.dumps(result) if options.json else "\n".join(_lines(job, cluster, load, result)))
    return 0


def _lines(job: Job, cluster: Cluster, load: Load, result: dict[str, Any]) -> list[str]:
    """Format a plan's figures as the lines of text that `hybrid3d plan` prints."""
    lines = summarize(job, cluster.card.name, job.config.model.dtype or "bfloat16")
    phases, switch, seconds = result["memory"]["phases"], result["switch"], result["seconds"]
    columns = [name for name in CATEGORIES if any(parts[name] for parts in phases.values())]
    lengths = f"{load.prompt_tokens} + {load.response_tokens} tokens"
    if job.actor.model.tower:
        lengths += f", of which images take {load.image_tokens} (--image-tokens)"
    lines += ["", f"Estimates for the fullest rank, at {lengths}"]
    width = max(18, *map(len, phases))
    lines.append(f"{'GiB':<{width}}" + "".join(f"{n:>13}" for n in [*columns, "total", "seconds"]))
    for phase, parts in phases.items():
        cells = [*(parts[name] / GIB for name in columns), parts.total() / GIB, seconds[phase]]
        lines.append(f"{phase:<{width}}" + "".join(f"{cell:>13.1f}" for cell in cells))
    host = ", ".join(f"{k} {n / GIB:.1f}" for k, n in result["memory"]["host_parts"].items())
    lines += [
        "",
        f"{'host memory':<14}{result['memory']['host_bytes'] / GIB:.1f} GiB on a node: {host}",
        *[
            f"{'switch':<14}receives {switch['bytes_received_max'] / GIB:.1f} GiB, in "
            f"{1e3 * switch['least_seconds']:.0f} ms at least; a full gather "
            f"{switch['bytes_received_full_gather'] / GIB:.1f} GiB, in "
            f"{1e3 * switch['least_seconds_full_gather']:.0f} ms"
        ]
        * job.config.generates,
        f"{'a step takes':<14}{seconds['step']:.1f} s, "
        f"or {result['tokens_per_s_per_gpu']:,} tokens/s per GPU",
    ]
    if result["chosen"]:
        lines.append(f"{'chosen':<14}" + f"\n{'':<14}".join(result["chosen"]))
    verdict = "fits" if result["fits"] else "DOES NOT FIT"
    limits = (
        f"{cluster.card.memory / GIB:.0f} GiB a GPU, and {cluster.host_memory / GIB:.0f} a node"
    )
    lines.append(f"{verdict:<13} in {limits}{_host_note(result['memory']['host_bytes'], cluster)}")
    lines += [f"{'':<14}{change}" for change in result["advice"]]
    if ranked := result.get("search"):
        fitting = sum(each["fits"] for each in ranked)
        lines += ["", f"{fitting} of {len(ranked)} legal layouts fit. The best:"]
    for each in (ranked or [])[:LAYOUTS_SHOWN]:
        cost = f"{each['step_seconds']:8.1f} s {each['peak_bytes'] / GIB:6.1f} GiB"
        misfit = ", does not fit" * (not each["fits"]) + _host_note(each["host_bytes"], cluster)
        lines.append(f"{cost}{misfit}  {' '.join(each['overrides'])}")
    return lines


def _host_note(host_bytes: int, cluster: Cluster) -> str:
    over = host_bytes > cluster.host_memory
    return f": it needs {host_bytes / GIB:.0f} GiB of host memory" if over else ""
