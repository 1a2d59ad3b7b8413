"""Time TRL's GRPOTrainer on reasoning-1.7b: python -m benchmarks.peers.trl_reasoning FOLDER

A step of short responses comes before the timed one, and compiles its kernels.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import common, reasoning
from benchmarks.peers.reasoning import NAME, RESPONSES, WORKLOAD
from benchmarks.peers.trl import Recorder, Tuning, build_trainer

WARM_UP_LENGTHS = [16] * RESPONSES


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


def main() -> None:
    parser = reasoning.argument_parser(__doc__)
    parser.add_argument("--micro-batch", type=int, default=1, choices=[1, 2, 4, 8])
    options = parser.parse_args()
    folder = options.folder.expanduser().resolve()
    grpo_changes = {
        "max_steps": 2,
        "num_generations": WORKLOAD.samples,
        "max_completion_length": WORKLOAD.response_tokens,
        "gradient_accumulation_steps": RESPONSES // options.micro_batch,
        "vllm_max_model_length": reasoning.MAX_MODEL_LEN,
    }
    vllm_changes = {
        "kv_cache_dtype": options.kv_cache_dtype,
        "compilation_config": {"cudagraph_capture_sizes": reasoning.VLLM_GRAPH_SIZES},
    }
    tuning = Tuning(options.micro_batch, options.cache_gib * 2**30)
    common.prepare_process()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It takes 0.08 s to prepare each new length.
    with common.stdout_to_stderr():
        lengths = reasoning.timed_lengths(folder)
        trainer = build_trainer(folder, NAME, tuning, grpo_changes, vllm_changes)
        limit_each_response(trainer.vllm_generation.llm, iter(WARM_UP_LENGTHS + lengths))
        score = trainer._get_per_token_logps_and_entropies
        trainer._get_per_token_logps_and_entropies = partial(score_without_padding, score)
        trainer.add_callback(recorder := Recorder(trainer))
        trainer.train()
    settings = {name: value for name, value in vars(options).items() if name != "folder"}
    common.print_report("trl", reasoning.summarize(recorder.steps[-1], lengths), **settings)


if __name__ == "__main__":
    main()
