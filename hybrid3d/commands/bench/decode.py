"""One rank of `hybrid3d bench decode`, which times a token at several numbers of sequences."""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hybrid3d.commands.bench.switch import resolve_without_fitting
from hybrid3d.config import load_config
from hybrid3d.config.programs import evaluation
from hybrid3d.job.job import Job
from hybrid3d.parallel_state.cluster import local_card
from hybrid3d.startup.rank import run_rank

if TYPE_CHECKING:
    from hybrid3d.parallel_state.world import World

SEQUENCES = 1, 8, 128
WARM_UP_TOKENS = 20
COPY_EFFICIENCY = 0.9  # An H100 copies 3.0 of its nominal 3.35 TB/s.


def measure(result: Path, job: Job, world: "World") -> None:
    from hybrid3d.session import Session

    if job.actor.model.lora:  # Only a session that trains makes new adapters.
        session = Session.for_training(job, world)
    else:
        session = Session.for_generation(job, world, None)
    with session:
        collector = session.parts.collector
        assert collector
        prompts = next(session.validation_rows())
        short = [prompt._replace(limits=(WARM_UP_TOKENS,)) for prompt in prompts]
        milliseconds = {}
        for count in SEQUENCES:
            collector.validate([short[:count]], 0)
            start = time.perf_counter()
            collector.validate([prompts[:count]], 0)
            seconds = time.perf_counter() - start
            milliseconds[count] = round(1e3 * seconds / job.config.data.max_response_length, 2)
        share = collector.replicas.take_metrics()["rollout/fused_decode_share"]
    figures = {"ms_per_token": milliseconds, "fused_decode_share": round(share, 4)}
    if card := world.device.type == "cuda" and local_card(1):
        read = job.actor.model.weights_per_token * world.dtype(job.config.model.dtype).itemsize
        floor = 1e3 * read / job.generation.tp / (COPY_EFFICIENCY * card.bandwidth)
        figures |= {"weights_ms": round(floor, 2), "ratio": round(milliseconds[1] / floor, 2)}
    if world.rank == 0:
        result.write_text(json.dumps(figures))


if __name__ == "__main__":
    work = partial(measure, Path(sys.argv[1]))
    settings = sys.argv[2:]
    if load_config(settings).lora_spelling:
        run_rank(work, partial(load_config, settings))
    run_rank(
        work, partial(load_config, settings, program=evaluation(None)), resolve_without_fitting
    )
