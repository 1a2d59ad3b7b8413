"""A step's throughput, MFU and memory."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import psutil
import torch

from hybrid3d.monitor.timer import Timer
from hybrid3d.parallel_state.cluster import GIB, card_named
from hybrid3d.parallel_state.world import World

PER_TOKEN_PHASES = "ref", "values", "adv", "update_critic", "update_actor"


class Work(NamedTuple):
    """What a step has done."""

    tokens: int  # This counts a prompt once for each of its responses.
    generated_tokens: int
    flops: Mapping[str, Mapping[str, int]]  # of each trained model's updates, by way of counting


class Performance:
    """Turns the phases that a timer has measured into a step's figures."""

    def __init__(self, timer: Timer, world: World) -> None:
        self._timer = timer
        self._world = world
        self._peak_allocated = 0

    def end_step(self, work: Work) -> dict[str, float]:
        """End the step's timing, and return its times, throughput, MFU and memory. A collective."""
        with self._timer("metrics"):
            memory = self._world.gather(self._memory())
        seconds = self._timer.seconds
        seconds["step"] = time.perf_counter() - self._timer.step_start
        metrics = {
            "perf/total_num_tokens": work.tokens,
            "perf/time_per_step": seconds["step"],
            "perf/throughput": work.tokens / seconds["step"] / self._world.size,
        }
        if "gen" in seconds:
            metrics["timing_per_token_ms/gen"] = (
                1e3 * seconds["gen"] / max(1, work.generated_tokens)
            )
        for phase in seconds.keys() & PER_TOKEN_PHASES:
            metrics[f"timing_per_token_ms/{phase}"] = 1e3 * seconds[phase] / max(1, work.tokens)
        metrics |= self._mfu(work)
        metrics |= {name: max(each[name] for each in memory) / GIB for name in memory[0]}
        return metrics | self._timer.take_phases()

    def _mfu(self, work: Work) -> dict[str, float]:
        card = card_named(self._world.device_name)
        if not (card and card.flops):
            return {}
        metrics = {}
        for model, counts in work.flops.items():
            if elapsed := self._timer.seconds.get(f"update_{model}"):
                for name, flops in counts.items():
                    metrics[f"perf/{name}/{model}"] = (
                        flops / elapsed / self._world.size / card.flops
                    )
        return metrics

    def _memory(self) -> dict[str, float]:
        memory: dict[str, float] = {"perf/cpu_memory_used_gb": psutil.virtual_memory().used}
        if self._world.device.type != "cuda":
            return memory
        free, total = torch.cuda.mem_get_info()
        peaks = self._timer.peaks
        training = max((peak for phase, peak in peaks.items() if phase != "gen"), default=0)
        self._peak_allocated = max([self._peak_allocated, *peaks.values()])
        memory |= {f"memory/peak_gb/{phase}": peak for phase, peak in peaks.items()}
        return memory | {
            "perf/max_memory_allocated_gb": self._peak_allocated,
            "perf/max_memory_reserved_gb": torch.cuda.max_memory_reserved(),
            "memory/training_peak_gb": training,
            "memory/device_used_gb": total - free,
        }
