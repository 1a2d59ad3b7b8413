"""Warnings about unread tool calls and about the use of the GPUs, each given once."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

ROLLOUT = "actor_rollout_ref.rollout"

Metrics = Mapping[str, float]


class Rule(NamedTuple):
    holds: Callable[[Metrics], bool]
    text: str
    steps: int = 3  # in a row, so that neither a warm-up nor one hiccup is taken for a fault


def _slow_switch(m: Metrics) -> bool:
    each = (
        max(m["switch/to_generation_ms"], m["switch/to_training_ms"]) / m["train/num_gen_batches"]
    )
    return each > max(100, 2 * m["switch/least_ms"])


UNREAD_CALLS = Rule(
    lambda m: any(
        m.get(f"{prefix}agent/broken_calls") and not m.get(f"{prefix}agent/tool_calls")
        for prefix in ("", "val-aux/")
    ),
    "the model writes what looks like tool calls, but none could be read, so no tool has run: "
    f"compare some responses (`hybrid3d report`) with the {ROLLOUT}.multi_turn.format that "
    "`hybrid3d check` prints",
    steps=1,
)
SPEED = [
    Rule(
        _slow_switch,
        f"a switch takes over 100 ms: a higher {ROLLOUT}.tensor_model_parallel_size, up to the "
        "training TP, moves fewer bytes",
    ),
    Rule(
        lambda m: m["switch/bucket_ms_max"] > max(5, 2 * m["switch/bucket_least_ms"]),
        "a bucket of the switch takes over 5 ms, and over twice what its bytes need: lower "
        "pipeline_model_parallel_size to keep a replica on one node, or check NCCL_IB_HCA",
    ),
    Rule(
        lambda m: m["rollout/kv_cache_usage_max"] < 0.7,
        f"the KV cache stays under 70% full: if responses are queueing, raise {ROLLOUT}."
        f"max_num_seqs; if memory is short, {ROLLOUT}.gpu_memory_utilization can go down",
    ),
]


class Advice:
    def __init__(self, generates: bool, on_gpu: bool) -> None:
        rules = [UNREAD_CALLS, *SPEED * on_gpu]
        self._streaks = dict.fromkeys(rules if generates else [], 0)

    def after_step(self, metrics: Metrics) -> list[str]:
        """Return the warnings that have become due with this step."""
        due = []
        for rule, streak in self._streaks.items():
            if streak < rule.steps:
                self._streaks[rule] = streak + 1 if rule.holds(metrics) else 0
                due += [rule.text] * (self._streaks[rule] == rule.steps)
        return due
