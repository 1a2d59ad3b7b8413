"""Warnings that a run learns nothing or is slow, each given once."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from hybrid3d.config import Config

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


NO_SIGNAL = (
    "so the reward prefers no response to another. Read some responses (trainer.rollout_data_dir): "
    "the reward may not find the answer in them, or the task may be too hard or too easy"
)
EQUAL_IN_GROUPS = Rule(
    lambda m: m.get("reward/zero_variance_groups") == 1,
    f"every group's scores are equal, {NO_SIGNAL}",
    steps=1,
)
EQUAL_IN_BATCH = Rule(
    lambda m: m.get("critic/score/max", 1) == m.get("critic/score/min", 0),
    f"all of a step's scores are equal, {NO_SIGNAL}",
    steps=1,
)
TRUNCATED = Rule(
    lambda m: m.get("response/truncated_ratio", 0) > 0.5,
    "most responses are cut off at the limit, and are scored unfinished: raise "
    "data.max_response_length, or turn a model's thinking off",
    steps=1,
)
UNREAD_CALLS = Rule(
    lambda m: any(
        m.get(f"{prefix}agent/broken_calls") and not m.get(f"{prefix}agent/tool_calls")
        for prefix in ("", "val-aux/")
    ),
    "the model writes what looks like tool calls, but none could be read, so no tool has run: "
    f"compare some responses (trainer.rollout_data_dir) with the {ROLLOUT}.multi_turn.format that "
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
    def __init__(self, config: Config, on_gpu: bool) -> None:
        rules = [EQUAL_IN_GROUPS if config.rollout.n > 1 else EQUAL_IN_BATCH] * config.uses_rewards
        rules += [TRUNCATED] * (not config.rollout.ignore_eos) + SPEED * on_gpu
        rules.append(UNREAD_CALLS)
        self._streaks = dict.fromkeys(rules if config.generates else [], 0)

    def after_step(self, metrics: Metrics) -> list[str]:
        """Return the warnings that have become due with this step."""
        due = []
        for rule, streak in self._streaks.items():
            if streak < rule.steps:
                self._streaks[rule] = streak + 1 if rule.holds(metrics) else 0
                due += [rule.text] * (self._streaks[rule] == rule.steps)
        return due
