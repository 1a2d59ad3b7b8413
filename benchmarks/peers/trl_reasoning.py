"""Time TRL's GRPOTrainer on reasoning-1.7b: python -m benchmarks.peers.trl_reasoning FOLDER

The timed step has the responses of the first step of `hybrid3d bench reasoning-1.7b --steps 1`.
Before it comes a step of short responses, in which kernels are compiled.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import common
from benchmarks.peers.trl import Recorder, Tuning, build_trainer
from hybrid3d.commands.bench.workloads import WORKLOADS
from hybrid3d.config import load_config
from hybrid3d.data.order import Order

NAME = "reasoning-1.7b"
WORKLOAD = WORKLOADS[NAME]
RESPONSES = WORKLOAD.prompts * WORKLOAD.samples
MAX_MODEL_LEN = WORKLOAD.prompt_tokens + WORKLOAD.response_tokens
WARM_UP_LENGTHS = [16] * RESPONSES


def timed_lengths(folder: Path) -> list[int]:
    """Return the lengths of the responses that hybrid3d draws first, from two steps' prompts."""
    model, rows = common.write_inputs(folder, NAME)
    config = load_config(WORKLOAD.overrides(model, folder, steps=2))
    drawn = Order(config, rows=2 * WORKLOAD.prompts, crc32=0).draw()
    return [length for index in drawn for length in WORKLOAD.response_lengths(rows[index])]


def limit_each_response(llm: Any, lengths: Iterator[int]) -> None:
    """Give each request its own limit, where TRL gives all of them one."""
    generate = llm.generate

    def limited(prompts: list[Any], sampling_params: Any, **options: Any) -> Any:
        own_params = [sampling_params.clone() for _ in prompts]
        for params in own_params:
            params.max_tokens = next(lengths)
        return generate(prompts, sampling_params=own_params, **options)

    llm.generate = limited


def score_without_padding(
    score: Callable[..., Any], model: Any, ids: Tensor, mask: Tensor, kept: int, **options: Any
) -> Any:
    """Give the reference one row at a time, where TRL pads them all to the step's longest."""
    if torch.is_grad_enabled():  # TRL trims the update's micro-batches itself.
        return score(model, ids, mask, kept, **options)
    prompt = ids.shape[1] - kept
    log_probs = torch.zeros(len(ids), kept, device=ids.device)
    for row, length in enumerate(mask[:, prompt:].sum(1).tolist()):
        own = slice(row, row + 1), slice(prompt + length)
        log_probs[row, :length] = score(model, ids[own], mask[own], length, **options)[0][0]
    return log_probs, None, None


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keep the model and prompts here")
    parser.add_argument("--micro-batch", type=int, default=1, choices=[1, 2, 4, 8])
    parser.add_argument("--cache-gib", type=int, default=26, help="the step needs 24 in bf16")
    parser.add_argument("--kv-cache-dtype", default="auto", choices=["auto", "fp8"])
    options = parser.parse_args()
    folder = options.folder.expanduser().resolve()
    grpo_changes = {
        "max_steps": 2,
        "num_generations": WORKLOAD.samples,
        "max_completion_length": WORKLOAD.response_tokens,
        "gradient_accumulation_steps": RESPONSES // options.micro_batch,
        "vllm_max_model_length": MAX_MODEL_LEN,
    }
    vllm_changes = {
        "kv_cache_dtype": options.kv_cache_dtype,
        "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, *range(8, RESPONSES + 1, 8)]},
    }
    tuning = Tuning(options.micro_batch, options.cache_gib * 2**30)
    common.prepare_process()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It takes 0.08 s to prepare each new length.
    with common.stdout_to_stderr():
        lengths = timed_lengths(folder)
        trainer = build_trainer(folder, NAME, tuning, grpo_changes, vllm_changes)
        limit_each_response(trainer.vllm_generation.llm, iter(WARM_UP_LENGTHS + lengths))
        score = trainer._get_per_token_logps_and_entropies
        trainer._get_per_token_logps_and_entropies = partial(score_without_padding, score)
        trainer.add_callback(recorder := Recorder(trainer))
        trainer.train()
    settings = {name: value for name, value in vars(options).items() if name != "folder"}
    common.print_report("trl", summarize(recorder.steps[-1], lengths), **settings)


if __name__ == "__main__":
    main()
