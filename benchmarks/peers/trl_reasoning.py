"""Time TRL's GRPOTrainer on reasoning-1.7b: python -m benchmarks.peers.trl_reasoning FOLDER"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.peers import common
from benchmarks.peers.trl import Recorder, Tuning, build_trainer
from hybrid3d.commands.bench.workloads import WORKLOADS

NAME = "reasoning-1.7b"
WORKLOAD = WORKLOADS[NAME]
RESPONSES = WORKLOAD.prompts * WORKLOAD.samples
MAX_MODEL_LEN = WORKLOAD.prompt_tokens + WORKLOAD.response_tokens


def response_lengths(rows: list[dict[str, Any]]) -> list[int]:
    """Return the length of each response, in the order in which TRL asks for them."""
    return [length for row in rows for length in WORKLOAD.response_lengths(row)]


def limit_each_response(llm: Any, lengths: Iterator[int]) -> None:
    """Give each request its own limit, where TRL gives all of them one."""
    generate = llm.generate

    def limited(prompts: list[Any], sampling_params: Any, **options: Any) -> Any:
        own_params = [sampling_params.clone() for _ in prompts]
        for params in own_params:
            params.max_tokens = next(lengths)
        return generate(prompts, sampling_params=own_params, **options)

    llm.generate = limited


def summarize(steps: list[common.Step], lengths: list[int]) -> dict[str, Any]:
    """Average the steps after the warm-up. Raise ValueError unless each had the right tokens."""
    for index, step in enumerate(steps):
        own_lengths = lengths[index * RESPONSES : (index + 1) * RESPONSES]
        tokens = RESPONSES * WORKLOAD.prompt_tokens + sum(own_lengths)
        if step.tokens != tokens:
            raise ValueError(f"step {index + 1} had {step.tokens} tokens, and not {tokens}")
    timed = steps[common.WARM_UP_STEPS :]
    seconds = {"step": fmean(step.seconds for step in timed)}
    seconds |= {name: fmean(step.phases[name] for step in timed) for name in timed[0].phases}
    return {
        "workload": NAME,
        "tokens_per_s": round(fmean(step.tokens for step in timed) / seconds["step"]),
        "seconds": {name: round(value, 3) for name, value in seconds.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keep the model and prompts here")
    parser.add_argument("--micro-batch", type=int, default=2, choices=[1, 2, 4, 8])
    parser.add_argument("--cache-gib", type=int, default=40)
    parser.add_argument("--kv-cache-dtype", default="auto", choices=["auto", "fp8"])
    options = parser.parse_args()
    folder = options.folder.expanduser().resolve()
    grpo_changes = {
        "num_generations": WORKLOAD.samples,
        "max_completion_length": WORKLOAD.response_tokens,
        "gradient_accumulation_steps": RESPONSES // options.micro_batch,
        "vllm_max_model_length": MAX_MODEL_LEN,
        "vllm_enable_sleep_mode": True,  # The cache and the activations do not fit together.
        "shuffle_dataset": False,
    }
    vllm_changes = {
        "kv_cache_dtype": options.kv_cache_dtype,
        "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, *range(8, RESPONSES + 1, 8)]},
    }
    tuning = Tuning(options.micro_batch, options.cache_gib * 2**30)
    common.prepare_process()
    with common.stdout_to_stderr():
        lengths = response_lengths(common.write_inputs(folder, NAME)[1])
        trainer = build_trainer(folder, NAME, tuning, grpo_changes, vllm_changes)
        limit_each_response(trainer.vllm_generation.llm, iter(lengths))
        trainer.add_callback(recorder := Recorder(trainer))
        trainer.train()
    settings = {name: value for name, value in vars(options).items() if name != "folder"}
    common.print_report("trl", summarize(recorder.steps, lengths), **settings)


if __name__ == "__main__":
    main()
