"""Both peers read the same inputs, give vLLM the same limits, and print the same report."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from hybrid3d.commands.bench.workloads import WORKLOADS, write_model

NAME = "grpo-1.5b"
WORKLOAD = WORKLOADS[NAME]
RESPONSES = WORKLOAD.prompts * WORKLOAD.samples
SEQUENCE_TOKENS = WORKLOAD.prompt_tokens + WORKLOAD.response_tokens
WARM_UP_STEPS, TOTAL_STEPS = 1, 3
LEARNING_RATE, WEIGHT_DECAY, KL_COEF = 1e-6, 0.01, 0.001  # These are hybrid3d's defaults.

VLLM_MAX_MODEL_LEN, VLLM_BATCHED_TOKENS = 512, 16384
VLLM_GRAPH_SIZES = [1, 8, 32, *range(64, RESPONSES, 64), RESPONSES]
VLLM_CACHE_BYTES = 7 * 2**30  # A step's tokens take 6.6 GiB if no prompt is shared.
VLLM_MEMORY_SHARE = 0.25  # With a cache of fixed size, vLLM only checks that this much is free.


class Step(NamedTuple):
    """Holds what a peer measured and counted in one training step."""

    seconds: float
    phases: dict[str, float]  # These are seconds too.
    tokens: int  # This counts the prompt once for each response.
    response_tokens: tuple[int, int]  # These are the shortest and the longest response's lengths.
    grad_norm: float


def write_inputs(folder: Path, name: str = NAME) -> tuple[Path, list[dict[str, Any]]]:
    """Write the files that `hybrid3d bench --folder` does; return the model's path and prompts."""
    workload = WORKLOADS[name]
    model, prompts = folder / f"model-{workload.shape}", folder / "prompts.jsonl"
    if not (model / "model.safetensors").exists():
        write_model(model, workload.shape)
    workload.write_prompts(prompts, workload.prompts * TOTAL_STEPS, workload.prompt_tokens)
    return model, [json.loads(line) for line in prompts.read_text().splitlines()]


def prepare_process() -> None:
    """Exit unless there is a GPU. Keep vLLM on this machine, and turn usage reports off."""
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU with 80 GB of memory.")
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        VLLM_USE_FLASHINFER_SAMPLER="0",
    )


def clock() -> float:
    """Return the time, once the GPU has finished its queued work."""
    torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send a peer's logs to stderr, its child processes' too, leaving stdout for the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def summarize(
    steps: list[Step],
    length: int = WORKLOAD.response_tokens,
    prompt_tokens: int = WORKLOAD.prompt_tokens,
) -> dict[str, Any]:
    """Average the steps after the warm-up. Raise ValueError unless all responses had `length`."""
    if len(steps) != TOTAL_STEPS:
        raise ValueError(f"expected {TOTAL_STEPS} steps, but the peer made {len(steps)}")
    tokens = RESPONSES * (prompt_tokens + length)
    for number, step in enumerate(steps, 1):
        if (step.tokens, *step.response_tokens) != (tokens, length, length):
            raise ValueError(
                f"step {number} had {step.tokens} tokens and responses of {step.response_tokens}; "
                f"the workload has {tokens} tokens and responses of exactly {length}"
            )
    timed = steps[WARM_UP_STEPS:]
    seconds = {"step": fmean(step.seconds for step in timed)}
    seconds |= {name: fmean(step.phases[name] for step in timed) for name in timed[0].phases}
    return {
        "workload": NAME,
        "tokens_per_s": round(tokens / seconds["step"]),
        "tokens_per_step": tokens,
        "seconds": {name: round(value, 3) for name, value in seconds.items()},
        "every_step_s": [round(step.seconds, 2) for step in steps],
        "grad_norms": [round(step.grad_norm, 4) for step in steps],
    }


def print_report(peer: str, result: dict[str, Any], **settings: Any) -> None:
    """Print the result as one line of JSON."""
    libraries = peer, "torch", "vllm", "transformers", "liger-kernel"
    machine = {
        "device": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in libraries},
    }
    print(json.dumps({"peer": peer} | result | settings | machine), flush=True)
