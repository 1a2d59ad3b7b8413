"""Warnings about a run's speed, each given once."""

from collections.abc import Callable, Mapping

ROLLOUT = "actor_rollout_ref.rollout"
STEPS = 3  # in a row, so that neither a warm-up nor one hiccup is taken for a fault

Metrics = Mapping[str, float]


def _slow_switch(m: Metrics) -> bool:
    each = (
        max(m["switch/to_generation_ms"], m["switch/to_training_ms"]) / m["train/num_gen_batches"]
    )
    return each > max(100, 2 * m["switch/least_ms"])


RULES: list[tuple[Callable[[Metrics], bool], str]] = [
    (
        _slow_switch,
        f"a switch takes over 100 ms: a higher {ROLLOUT}.tensor_model_parallel_size, up to the "
        "training TP, moves fewer bytes",
    ),
    (
        lambda m: m["switch/bucket_ms_max"] > max(5, 2 * m["switch/bucket_least_ms"]),
        "a bucket of the switch takes over 5 ms, and over twice what its bytes need: lower "
        "pipeline_model_parallel_size to keep a replica on one node, or check NCCL_IB_HCA",
    ),
    (
        lambda m: m["rollout/kv_cache_usage_max"] < 0.7,
        f"the KV cache stays under 70% full: if responses are queueing, raise {ROLLOUT}."
        f"max_num_seqs; if memory is short, {ROLLOUT}.gpu_memory_utilization can go down",
    ),
]


class Advice:
    def __init__(self) -> None:
        self._streaks = [0] * len(RULES)

    def after_step(self, metrics: Metrics) -> list[str]:
        due = []
        for index, (holds, text) in enumerate(RULES):
            if (streak := self._streaks[index]) < STEPS:
                self._streaks[index] = streak + 1 if holds(metrics) else 0
                due += [text] * (self._streaks[index] == STEPS)
        return due
