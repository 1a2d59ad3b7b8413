"""Measure what a step's batch costs a rank on the host: python -m benchmarks.batch

The ordinary trainer makes a GRPO step with a KL loss and routing replay, on CPU ranks. No model
computes: responses are random numbers, and each micro-batch is packed and gets constant log-probs.
"""

import argparse
import json
import math
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from tests import ranks, tiny

SAMPLES, PROMPT_TOKENS, RESPONSE_TOKENS, EXPERTS, UPDATES = 8, 128, 2048, 8, 4
LOG_PROB = -1.0


def generate_without_a_model(trainer, layers: int, top_k: int) -> None:
    """Have the rollout engine finish each turn at once, with random tokens and routing."""
    from hybrid3d.batch.turn import Tokens

    engine, ready = ranks.generation_engine(trainer.session), []

    def submit(turn):
        length, rng = turn.sampling.max_tokens, np.random.default_rng(turn.prompt_ids)
        ids = np.random.default_rng(turn.sampling.seed).integers(8, 100, length, np.int32)
        log_probs, versions = np.full(length, LOG_PROB, np.float32), np.zeros(length, np.int32)
        turn.extend(Tokens(ids, np.ones(length, bool), log_probs, versions))
        experts = rng.integers(EXPERTS, size=(1, layers, top_k), dtype=np.int16)
        turn.routing = experts.repeat(len(turn.prompt_ids) + length - 1, 0)
        turn.finish_reason = "length"
        ready.append(turn)

    engine.submit, engine.step = submit, lambda: [ready.pop() for _ in range(len(ready))]
    type(engine).unfinished = property(lambda _: len(ready))


def train_without_a_model() -> None:
    """Replace Megatron's schedule by one that gives each micro-batch constant outputs."""
    from hybrid3d.training import engine

    def model(batch):
        return torch.full((2, len(batch.tokens)), LOG_PROB, requires_grad=torch.is_grad_enabled())

    def schedule(forward_step_func, data_iterator, num_microbatches, **_):
        for _ in range(num_microbatches):
            outputs, finish = forward_step_func(data_iterator[0], model)
            finish(outputs)

    engine.get_forward_backward_func = lambda: schedule


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def one_step(world, overrides: list[str], layers: int, top_k: int) -> dict[str, float]:
    """Return the memory that a step adds to this rank at its peak, and the CPU time it takes."""
    with ranks.trainer_for(world, overrides) as trainer:
        generate_without_a_model(trainer, layers, top_k)
        train_without_a_model()
        loop = ranks.loop(trainer)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak
        before, start = resident_bytes("VmRSS"), time.process_time()
        metrics = loop.step()
        seconds, peak = time.process_time() - start, resident_bytes("VmHWM")
    phases = {k.removeprefix("timing_s/"): v for k, v in metrics.items() if "timing_s/" in k}
    step, _, _ = map(phases.pop, ["step", "update_weights", "wait_for_slowest_replica"])
    return {"bytes": peak - before, "seconds": seconds, "untimed": 1 - sum(phases.values()) / step}


def settings(folder: Path, tokens: int, options: argparse.Namespace) -> list[str]:
    """Write the model and the prompts for a step of about this many tokens."""
    prompts = UPDATES * math.ceil(tokens / (PROMPT_TOKENS + RESPONSE_TOKENS) / SAMPLES / UPDATES)
    shape = {"num_hidden_layers": options.layers, "num_experts_per_tok": options.top_k}
    model = tiny.write_model(folder / "model", "qwen3_moe", max_position_embeddings=4096, **shape)
    rows = tiny.write_rows(folder / "prompts.jsonl", [tiny.row("x" * 118)] * prompts)
    return tiny.overrides(
        model,
        rows,
        folder,
        data__train_batch_size=prompts,
        data__max_prompt_length=PROMPT_TOKENS,
        data__max_response_length=RESPONSE_TOKENS,
        rollout__n=SAMPLES,
        rollout__engine_kwargs__vllm__kv_cache_memory_bytes=2**26,
        actor__ppo_mini_batch_size=prompts // UPDATES,
        actor__use_kl_loss=True,
        actor__router_replay__mode="R3",
        trainer__rollout_data_dir="null",
        steps=1,
    )


def planned_bytes(overrides: list[str], size: int) -> int:
    """Return the planner's estimate of a rank's host memory for the batch."""
    from hybrid3d.config import load_config
    from hybrid3d.job.job import resolve
    from hybrid3d.planner.host import batch_bytes
    from hybrid3d.planner.load import load_of

    job = resolve(load_config(overrides), size)
    return batch_bytes(job, load_of(job.config), rank=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8], help="the DP sizes")
    parser.add_argument("--tokens", type=float, nargs="+", default=[1e6, 1e7], help="in a step")
    parser.add_argument("--layers", type=int, default=4, help="expert layers")
    parser.add_argument("--top-k", type=int, default=2, help="experts for each token")
    options = parser.parse_args()
    for size in options.ranks:
        for tokens in map(int, options.tokens):
            with tempfile.TemporaryDirectory() as folder:
                overrides = settings(Path(folder), tokens, options)
                results = ranks.run(size, one_step, overrides, options.layers, options.top_k)
                worst = {key: max(each[key] for each in results) for key in results[0]}
                figures = {
                    "peak_mib": round(worst["bytes"] / 2**20),
                    "planned_mib": round(planned_bytes(overrides, size) / 2**20),
                    "cpu_seconds": round(worst["seconds"], 2),
                    "timed_share": round(1 - worst["untimed"], 4),
                }
            print(json.dumps({"ranks": size, "tokens": tokens} | figures), flush=True)


if __name__ == "__main__":
    main()
