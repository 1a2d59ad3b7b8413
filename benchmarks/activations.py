"""Measure an update's memory under context parallelism: python -m benchmarks.activations FOLDER

The trainer runs forward and backward over a step of `hybrid3d bench 128k-1.5b`, without vLLM.
Ranks share the GPU if there is only one, and Adam stays on the host so that four of them fit.
"""

import argparse
import json
from pathlib import Path

import torch

from hybrid3d.commands.bench.memory import allocation_peak
from hybrid3d.commands.bench.run import prepare
from hybrid3d.commands.bench.workloads import SHAPES, WORKLOADS
from hybrid3d.config import load_config
from hybrid3d.config.keys import ACTOR
from hybrid3d.job.job import resolve
from hybrid3d.parallel_state.cluster import CARDS, GIB, Cluster
from hybrid3d.planner import memory
from hybrid3d.planner.load import load_of
from tests import ranks
from tests.batches import batch_of, by_hand


def measured(world, overrides: list[str]) -> tuple[int, int]:
    """Return this rank's peak bytes of activations, and of all tensors on its GPU."""
    engine, config = ranks.engine_for(world, overrides)
    load = load_of(config)
    samples = by_hand([load.response_tokens] * load.samples, load.samples, load.prompt_tokens)
    with engine.updating(), allocation_peak(world.device) as peak:
        engine.backward(batch_of(world, samples), lambda output, *_: output[0].mean())
    return peak(), torch.cuda.max_memory_allocated()


def planned(overrides: list[str], size: int) -> tuple[int, int]:
    """Return the planner's estimates of the same two."""
    job = resolve(load_config(overrides), size)
    cluster = Cluster(CARDS["h100"], job.actor.layout.size, job.actor.layout.size)
    parts = memory.fullest(job, cluster, load_of(job.config))["actor update"]
    return parts["activations"], parts.total() - parts["other"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keep the model here")
    parser.add_argument("--cp", type=int, nargs="+", default=[1, 4], help="the CP sizes")
    parser.add_argument("--model", choices=SHAPES, default="1.5b")
    parser.add_argument("overrides", nargs="*", help="further config keys, as key=value")
    options = parser.parse_intermixed_args()
    workload = WORKLOADS["128k-1.5b"]._replace(shape=options.model)
    for size in options.cp:
        settings = [
            f"trainer.n_gpus_per_node={size}",
            f"{ACTOR}.megatron.context_parallel_size={size}",
            f"{ACTOR}.optim.override_optimizer_config.optimizer_cpu_offload=true",
            f"{ACTOR}.use_kl_loss=false",
            *options.overrides,
        ]
        overrides = prepare(workload, options.folder, 1, settings)
        results = ranks.run(size, measured, overrides, gpu=torch.cuda.is_available())
        worst = map(max, zip(*results, strict=True))
        figures = {
            f"{name}_gib": {"measured": round(found / GIB, 2), "planned": round(plan / GIB, 2)}
            for name, found, plan in zip(
                ["activations", "all_tensors"], worst, planned(overrides, size), strict=True
            )
        }
        print(json.dumps({"cp": size} | figures), flush=True)


if __name__ == "__main__":
    main()
