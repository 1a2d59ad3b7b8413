"""One rank of `hybrid3d bench switch`, which times the switch from training to generation and back.

It measures hybrid3d's resharding, and then a baseline that gathers full tensors, on the same
trainer.
"""

import json
import logging
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from math import prod
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from hybrid3d.config import Config, load_config
from hybrid3d.job.job import Job, resolve
from hybrid3d.job.roles import Reader
from hybrid3d.parallel_state.devices import hide_gpus_if_asked
from hybrid3d.parallel_state.environment import Place
from hybrid3d.startup.libraries import prepare_libraries
from hybrid3d.startup.rank import run_rank

if TYPE_CHECKING:
    from hybrid3d.parallel_state.world import World
    from hybrid3d.training.engine import TrainableEngine

log = logging.getLogger("hybrid3d")

PROMPT, NEW_TOKENS = list(range(1, 9)), 8


def random_trainer(job: Job, world: "World") -> "TrainableEngine":
    import torch

    from hybrid3d.training.engine import TrainableEngine

    class RandomEngine(TrainableEngine):
        """A trainer with random weights in Megatron's real buffers, and no optimizer state.

        Switching to generation never touches the optimizer state, so the benchmark needs none.
        """

        def _load_initial_weights(self) -> None:
            for parameter, param_shard in self.param_shards.items():
                for region, at in param_shard.pieces:
                    seed = zlib.crc32(str(region).encode())  # the same for every copy of it
                    mean = float(region.name.endswith("norm.weight"))
                    generator = torch.Generator(world.device).manual_seed(seed)
                    values = parameter.data.view(-1)[at : at + region.size]
                    values.normal_(mean, 0.02, generator=generator)

        def _prepare(self) -> None:
            """Do nothing, since the benchmark needs no optimizer."""

    return RandomEngine(job.actor, world.dtype(job.config.model.dtype), world, job.fallbacks)


def _time(
    switch: AbstractContextManager[None],
    trainer: Any,
    trips: int,
    untimed: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Time `trips` round trips from training to generation and back, after one warm-up trip.

    Return the median milliseconds of each direction and of the round trip, and the longest single
    switch. Each time is the slowest rank's. A backward pass and `untimed` run before each trip.
    """
    world = trainer.world

    def timed(action: Any, *arguments: Any) -> float:
        world.synchronize()
        world.barrier()
        start = time.perf_counter()
        action(*arguments)
        world.synchronize()
        return max(world.gather(1e3 * (time.perf_counter() - start)))

    times = []
    for _ in range(1 + trips):
        trainer.warm_up()
        untimed()
        times.append((timed(switch.__enter__), timed(switch.__exit__, None, None, None)))
    there, back = zip(*times[1:], strict=True)
    return {
        "to_generation_ms": round(median(there), 2),
        "to_training_ms": round(median(back), 2),
        "round_trip_ms": round(median(map(sum, times[1:])), 2),
        "slowest_direction_ms": round(max(*there, *back), 2),
    }


def _greedy(engine: Any) -> list[int]:
    from vllm import SamplingParams
    from vllm.inputs import tokens_input

    settings = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False
    )
    engine.add_request("greedy", tokens_input(PROMPT), settings)
    outputs: list[Any] = []
    while not (outputs and outputs[0].finished):
        outputs = engine.step()
    return list(outputs[0].outputs[0].token_ids)


def measure(job: Job, world: "World") -> None:
    prepare_libraries(world.device.type == "cuda")
    import torch

    from hybrid3d.commands.bench.baseline import FullGather
    from hybrid3d.commands.bench.memory import allocation_peak, weight_memory
    from hybrid3d.reshard.manager import MANAGERS
    from hybrid3d.startup.engines import generation_engine

    config, dtype = job.config, world.dtype(job.config.model.dtype)
    trips = config.trainer.total_training_steps or 1
    trainer = random_trainer(job, world)
    rollout = generation_engine(job, world, stop_ids=[])
    manager = MANAGERS[job.actor.strategy](trainer, rollout, job.actor.model, job.generation, world)
    ours = _time(manager, trainer, trips) | weight_memory(manager, world.device)
    with manager:
        our_text = _greedy(rollout.vllm)
    metrics = manager.take_metrics()
    ours |= {name: metrics[f"switch/{name}"] for name in ("bytes_received_max", "recoveries")}

    log.info(f"hybrid3d: {ours}; starting the baseline")
    cache_bytes = len(manager.cache)
    rollout.stop()
    manager.block.release()
    torch.cuda.empty_cache()
    with rollout.settings.arguments(cache_bytes) as arguments:
        baseline = FullGather(trainer, arguments)
    # vLLM can only wake once training has returned its memory to the driver; that is not counted.
    theirs = _time(baseline, trainer, trips, untimed=torch.cuda.empty_cache)
    with baseline:
        same_output = _greedy(baseline.engine) == our_text
    with allocation_peak(world.device) as allocated, baseline:
        pass
    held = manager.kept_bytes + baseline.weight_bytes() + allocated()
    theirs |= {
        "peak_weight_ratio": held / max(manager.kept_bytes, manager.shard_bytes),
        "allocated_bytes": allocated(),
        "bytes_received_max": baseline.bytes_received,
    }

    model_bytes = sum(map(prod, job.actor.model.shapes().values())) * dtype.itemsize
    result = {
        "layout": f"{job.actor.layout} -> TP{job.generation.tp}",
        "dtype": str(dtype).removeprefix("torch."),
        "model_bytes": model_bytes,
        "kv_cache_bytes": cache_bytes,
        "same_greedy_output": all(world.gather(same_output)),
        "speed_up": round(theirs["round_trip_ms"] / ours["round_trip_ms"], 2),
    }
    for name, figures in ("hybrid3d", ours), ("baseline", theirs):
        everyone = world.gather(figures)
        worst = {key: round(max(each[key] for each in everyone), 4) for key in figures}
        result[name] = worst | {
            "share_of_model_received": round(worst["bytes_received_max"] / model_bytes, 4)
        }
    if world.rank == 0:
        Path(config.trainer.default_local_dir, "switch.json").write_text(json.dumps(result))
    world.barrier()


def resolve_without_fitting(config: Config, place: Place, _: list[str], read: Reader) -> Job:
    """Build the `Job` without fitting it to GPU memory, which is needless without an optimizer."""
    hide_gpus_if_asked(config.trainer.device)
    return resolve(config, place.size, read)


if __name__ == "__main__":
    run_rank(measure, partial(load_config, sys.argv[1:]), resolve_without_fitting)
