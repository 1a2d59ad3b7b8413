"""Time verl on reasoning-1.7b: python -m benchmarks.peers.verl_reasoning FOLDER [key=value ...]

Two steps of short responses come before the timed one, and compile its kernels.
"""

from pathlib import Path
from typing import Any

from benchmarks.peers import common, kernels, reasoning, verl
from benchmarks.peers.reasoning import NAME, RESPONSES, WORKLOAD
from benchmarks.peers.verl import ACTOR, ROLLOUT

# Triton compiles one kernel for micro-batches of a multiple of 16 tokens, and one for the others.
WARM_UP_LENGTHS = [16] * RESPONSES + [17 + number % 7 for number in range(RESPONSES)]
TUNING = [
    "data.shuffle=false",  # The rows are in the order of their steps.
    f"{ROLLOUT}.agent.agent_loop_config_path='{verl.AGENT_LOOPS}'",
    f"{ROLLOUT}.agent.default_agent_loop=limited",
    f"{ROLLOUT}.free_cache_engine=true",  # The cache does not fit beside the activations.
    f"{ROLLOUT}.max_model_len={reasoning.MAX_MODEL_LEN}",
    f"{ROLLOUT}.cudagraph_capture_sizes={reasoning.VLLM_GRAPH_SIZES}",
    f"{ACTOR}.ppo_mini_batch_size={WORKLOAD.prompts // WORKLOAD.updates}",
]


def with_limits(rows: list[dict[str, Any]], lengths: list[int]) -> list[dict[str, Any]]:
    """Give each row the lengths of its own responses."""
    starts = range(0, len(lengths), WORKLOAD.samples)
    return [
        row | {"max_response_length": lengths[start : start + WORKLOAD.samples]}
        for row, start in zip(rows, starts, strict=True)
    ]


def configure(folder: Path, cache_gib: int, kv_cache_dtype: str, overrides: list[str]) -> Any:
    """Write the model and prompts into `folder`, and compose verl's config for them."""
    model, rows = common.write_inputs(folder, NAME)
    rows = with_limits(rows, WARM_UP_LENGTHS + reasoning.timed_lengths(folder))
    settings = verl.workload_overrides(WORKLOAD, model, verl.write_prompts(folder, rows))
    settings += verl.TUNING + verl.LOCAL_RAY + verl.FUSED_HEAD + verl.OLD_LOG_PROBS + TUNING
    settings += [
        f"{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes={cache_gib * 2**30}",
        f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_dtype={kv_cache_dtype}",
    ]
    return verl.compose_config(settings + overrides)


def main() -> None:
    parser = reasoning.argument_parser(__doc__)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    settings = vars(parser.parse_intermixed_args())
    folder = settings.pop("folder").expanduser().resolve()
    log = folder / "verl-metrics.jsonl"
    common.prepare_process()
    with common.stdout_to_stderr():
        verl.train(configure(folder, **settings), log)
    result = reasoning.summarize(verl.read_steps(log)[-1], reasoning.timed_lengths(folder))
    common.print_report("verl", result, attention=kernels.ATTENTION_KERNEL, **settings)


if __name__ == "__main__":
    main()
