"""Times generation through `train`, `eval` and `Session.generate`, and gives its floor.

python -m benchmarks.interfaces FOLDER large
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from hybrid3d import Session
from hybrid3d.commands import evaluate
from hybrid3d.commands.bench.decode import COPY_EFFICIENCY
from hybrid3d.commands.bench.run import prepare
from hybrid3d.commands.bench.workloads import SHAPES, Workload
from hybrid3d.models.families import describe
from hybrid3d.parallel_state.cluster import CARDS, Card, local_card

BF16_BYTES = 2
CASES = {
    "small": Workload("smollm2-1.7b", 12, 4, 700, response_tokens=1024, median_tokens=200),
    "large": Workload(
        "7b",
        prompts=48,
        samples=6,
        prompt_tokens=1000,
        response_tokens=2048,
        median_tokens=400,
        settings=("actor_rollout_ref.model.lora_rank=32",),  # for training to fit in 80 GB
    ),
    "tiny": Workload("tiny", 3, 2, 16, response_tokens=12, median_tokens=6),
}


def floor_seconds(workload: Workload, lengths: np.ndarray, card: Card) -> float:
    """Return a dense model's least time, if all responses start together and none has drafts.

    `lengths` is [prompts, samples]. Each pass reads the cache, with a group's prompt once. It also
    reads the weights or multiplies by them, whichever takes longer.
    """
    model = describe(SHAPES[workload.shape])
    bandwidth = COPY_EFFICIENCY * card.bandwidth
    prompt_tokens = len(lengths) * workload.prompt_tokens
    squares = prompt_tokens * workload.prompt_tokens
    prefill = model.training_flops(prompt_tokens, len(lengths), squares) / 3 / card.flops

    sampled = np.arange(1, lengths.max())  # before each pass of decoding
    running = lengths[:, :, None] > sampled
    rows = running.sum((0, 1))
    cached = rows * sampled + running.any(1).sum(0) * workload.prompt_tokens
    cache = cached * model.cached_per_token(1) * BF16_BYTES / bandwidth
    weights = model.weights_per_token * BF16_BYTES / bandwidth
    products = rows * 2 * model.weights_per_token / card.flops
    return prefill + float((cache + np.maximum(weights, products)).sum())


def timed(method: Callable[[Session], Any], result: Path) -> Callable[[Session], Any]:
    """Return a method that also writes its seconds into `result`."""

    def call(session: Session) -> Any:
        start = time.perf_counter()
        responses = method(session)
        result.write_text(str(time.perf_counter() - start))
        return responses

    return call


def time_session(result: Path, settings: list[str]) -> None:
    with Session(*settings) as session:
        timed(Session.generate, result)(session)


def time_eval(result: Path, settings: list[str]) -> None:
    """Run the command's one rank. Its time includes the rewards, as it cannot end without them."""
    with patch.object(Session, "held_out_responses", timed(Session.held_out_responses, result)):
        evaluate.main(settings, None, as_json=True)


def seconds_of(interface: str, folder: Path, settings: list[str]) -> dict[str, float]:
    """Return the seconds of generation, and those of the whole command, in a new process."""
    result = folder / "seconds.txt"
    command = ["hybrid3d", "train"]
    if interface != "train":
        command = [__spec__.name, interface, str(result)]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", *command, *settings], stdout=sys.stderr, check=True)
    whole = time.perf_counter() - start
    if interface == "train":
        step = (folder / "run/metrics.jsonl").read_text().splitlines()[-1]
        generation = json.loads(step)["timing_s/gen"]
    else:
        generation = float(result.read_text())
    return {"generate_s": round(generation, 3), "command_s": round(whole, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keep the model and prompts here")
    parser.add_argument("case", choices=CASES)
    options = parser.parse_args()
    folder = options.folder.expanduser().resolve()
    workload = CASES[options.case]
    prompts = folder / "prompts.jsonl"
    training = prepare(workload, folder, 1, [])
    held_out = [
        f"data.val_files={prompts}",
        f"actor_rollout_ref.rollout.val_kwargs={{do_sample:true,temperature:1,n:{workload.samples}}}",
    ]
    rows = map(json.loads, prompts.read_text().splitlines())
    lengths = np.array([workload.response_lengths(row) for row in rows])
    card = local_card(1) or CARDS["h100"]
    floor = floor_seconds(workload, lengths, card)
    result: dict[str, Any] = {"case": options.case, "response_tokens": int(lengths.sum())}
    result |= {"floor_s": round(floor, 3), "floor_on": card.name}
    result["eval"] = seconds_of("eval", folder, [*training, *held_out])
    result["session"] = seconds_of("session", folder, training)
    result["train"] = seconds_of("train", folder, training)
    print(json.dumps(result))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["eval", result, *settings]:
            time_eval(Path(result), settings)
        case ["session", result, *settings]:
            time_session(Path(result), settings)
        case _:
            main()
