"""What each shortcut is worth on grpo-1.5b, on one GPU.

python scripts/measure_shortcuts.py FOLDER [key=value ...]

One trainer makes six steps. Each goes without one shortcut of generation and one of training, and
prints their phases' seconds. It decodes with vLLM's kernels, which work with either sampler.
"""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hybrid3d.commands.bench.run import prepare
from hybrid3d.commands.bench.workloads import WORKLOADS
from hybrid3d.config import load_config
from hybrid3d.errors import exit_on_error
from hybrid3d.job.job import Job
from hybrid3d.main_ppo import open_trainer
from hybrid3d.startup.rank import run_rank

Switch = tuple[str, list[tuple[Any, str, Any]]]  # a name, and the attributes that it changes

STEPS = 6
TRAINING = "timing_s/ref", "timing_s/old_log_prob", "timing_s/update_actor"


def measure(job: Job, world: Any) -> None:
    with open_trainer(job, world) as trainer:
        from hybrid3d.fit import TrainingLoop

        loop = TrainingLoop(trainer.session, trainer.step)
        for generation, training in zip(*switches(trainer), strict=True):
            print(json.dumps(step(loop, generation, training)))


def step(loop: Any, generation: Switch, training: Switch) -> dict[str, Any]:
    for owner, name, value in generation[1] + training[1]:
        patch.object(owner, name, value).start()
    metrics = loop.step()
    patch.stopall()
    return {
        "generation": generation[0],
        "generation_s": round(metrics["timing_s/gen"], 2),
        "training": training[0],
        "training_s": round(sum(metrics[phase] for phase in TRAINING), 2),
        "peak_gib": metrics.get("memory/training_peak_gb"),
    }


def switches(trainer: Any) -> list[list[Switch]]:
    """Each step's, for generation and for training."""
    from hybrid3d.kernels import attention
    from hybrid3d.rollout.vllm.sampler import OnePassSampler, Sampler

    trained, frozen, replicas, _ = trainer.session.parts.engines
    scheduler, actor = replicas.engine.internals.scheduler, trainer.actor
    sampler = [(OnePassSampler, "__call__", Sampler.__call__)]
    engines, head = (trained["actor"], frozen["ref"]), trained["actor"]._stages[0].output_layer

    def burst(steps: int) -> list[tuple[Any, str, Any]]:
        return [(scheduler, "_passes", steps), (scheduler, "num_lookahead_tokens", steps - 1)]

    generation = [
        ("warm-up", []),
        ("warm-up", sampler),
        ("default", []),
        ("vLLM's sampler", sampler),
        ("decode_steps=8", burst(8)),
        ("decode_steps=1", burst(1)),
    ]
    training = [
        ("warm-up", []),
        ("FlashAttention 2", [(attention, "suits", lambda *_: False)]),
        ("default", []),
        ("unshared prompts", [(e, "role", replace(e.role, share_prompts=False)) for e in engines]),
        ("a pass for old log-probs", [(type(actor), "needs_all_log_probs_first", True)]),
        ("all logits at once", [(head, "chunk", 2**31)]),
    ]
    return [generation, training]


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        print(__doc__)
        sys.exit(0 if {"-h", "--help"} & set(sys.argv) else 2)
    overrides = ["actor_rollout_ref.rollout.fused_decode=false", *sys.argv[2:]]
    with exit_on_error():
        settings = prepare(WORKLOADS["grpo-1.5b"], Path(sys.argv[1]).resolve(), STEPS, overrides)
    run_rank(measure, partial(load_config, settings))
