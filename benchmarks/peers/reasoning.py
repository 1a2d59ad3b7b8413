"""Both peers time the responses of the first step of `hybrid3d bench reasoning-1.7b --steps 1`."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.peers import common
from hybrid3d.commands.bench.workloads import WORKLOADS
from hybrid3d.config import load_config
from hybrid3d.data.order import Order

NAME = "reasoning-1.7b"
WORKLOAD = WORKLOADS[NAME]
RESPONSES = WORKLOAD.prompts * WORKLOAD.samples
MAX_MODEL_LEN = WORKLOAD.prompt_tokens + WORKLOAD.response_tokens
VLLM_GRAPH_SIZES = [1, 2, 4, *range(8, RESPONSES + 1, 8)]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the arguments that both peers take."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="keep the model and prompts here")
    parser.add_argument("--cache-gib", type=int, default=26, help="the step needs 24 in bf16")
    parser.add_argument("--kv-cache-dtype", default="auto", choices=["auto", "fp8"])
    return parser


def timed_lengths(folder: Path) -> list[int]:
    """Return the lengths of the responses that hybrid3d draws first, from two steps' prompts."""
    model, rows = common.write_inputs(folder, NAME)
    config = load_config(WORKLOAD.overrides(model, folder, steps=2))
    drawn = Order(config, rows=2 * WORKLOAD.prompts, crc32=0).draw()
    return [length for index in drawn for length in WORKLOAD.response_lengths(rows[index])]


def summarize(step: common.Step, lengths: list[int]) -> dict[str, Any]:
    """Raise ValueError unless the step had the right tokens."""
    tokens = RESPONSES * WORKLOAD.prompt_tokens + sum(lengths)
    if step.tokens != tokens:
        raise ValueError(f"the step had {step.tokens} tokens, and not {tokens}")
    seconds = {"step": step.seconds} | step.phases
    return {
        "workload": NAME,
        "tokens_per_s": round(tokens / step.seconds),
        "tokens_per_step": tokens,
        "seconds": {name: round(value, 3) for name, value in seconds.items()},
    }
