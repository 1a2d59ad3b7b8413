"""Time per phase, throughput, MFU and memory."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise

import psutil
import torch

from hybrid3d import progress
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.job.role import Role
from hybrid3d.monitor.boards import Span
from hybrid3d.parallel_state.cluster import GIB, card_named
from hybrid3d.parallel_state.world import World

PER_TOKEN_PHASES = "ref", "values", "adv", "update_critic", "update_actor"


def count_flops(role: Role, trajectories: Sequence[Trajectory]) -> dict[str, int]:
    """Return two counts of the FLOPs of an update on these trajectories.

    "mfu" follows verl's formula. "mfu_computed" counts only what is really computed: a shared
    prompt once per group, and the output layer only for trained tokens.
    """
    lengths = [len(each.prompt.ids) + each.length for each in trajectories]
    tokens, squares = sum(lengths), sum(length**2 for length in lengths)
    nominal = role.model.update_flops(tokens, 2 * tokens, squares)  # verl counts the embedding
    pairs = pairwise(trajectories) if role.share_prompts else []
    shared = [len(b.prompt.ids) for a, b in pairs if a.shares_prompt_with(b)]
    outputs = sum(each.trained_length for each in trajectories) * (role.model.head == "tokens")
    tokens, squares = tokens - sum(shared) - len(lengths), squares - sum(n**2 for n in shared)
    return {"mfu": nominal, "mfu_computed": role.model.update_flops(tokens, outputs, squares)}


class Timer:
    """Times a step's phases. The step lasts from its first phase until `metrics` is called."""

    def __init__(self, world: World) -> None:
        self._world, self._on_gpu = world, world.device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._peaks: dict[str, int] = {}  # of allocated bytes, in each of the step's phases
        self._spans: list[Span] = []
        self._start = self._peak_allocated = 0.0

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start, wall_clock = time.perf_counter(), time.time()
        if not self._seconds:
            self._start, self._peaks = start, {}
            progress.steps.start_clock()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        with self._world.watchdog.watching(phase):
            yield
            self._world.synchronize()
        self._spans.append(Span(phase, wall_clock, time.perf_counter() - start))
        self._seconds[phase] += self._spans[-1].seconds
        if self._on_gpu:
            self._peaks[phase] = max(self._peaks.get(phase, 0), torch.cuda.max_memory_allocated())

    def take_spans(self) -> list[list[Span]]:
        """Return on rank 0 each rank's timed phases since the last call. All ranks must call it."""
        spans, self._spans = self._spans, []
        return self._world.gather_on_rank0(spans)

    def take_phases(self) -> dict[str, float]:
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {f"timing_s/{phase}": value for phase, value in seconds.items()}

    def metrics(
        self, trajectories: Sequence[Trajectory], flops: Mapping[str, Mapping[str, int]]
    ) -> dict[str, float]:
        """End the step, and return its times, throughput, MFU and memory. A collective.

        `flops` has the counts of each trained model's updates.
        """
        with self("metrics"):
            memory = self._world.gather(self._memory())
        seconds, ranks = self._seconds, self._world.size
        seconds["step"] = time.perf_counter() - self._start
        response_tokens = sum(each.length for each in trajectories)
        tokens = response_tokens + sum(len(each.prompt.ids) for each in trajectories)
        metrics = {
            "perf/total_num_tokens": tokens,
            "perf/time_per_step": seconds["step"],
            "perf/throughput": tokens / seconds["step"] / ranks,
        }
        if "gen" in seconds:
            metrics["timing_per_token_ms/gen"] = 1e3 * seconds["gen"] / max(1, response_tokens)
        for phase in seconds.keys() & PER_TOKEN_PHASES:
            metrics[f"timing_per_token_ms/{phase}"] = 1e3 * seconds[phase] / tokens
        peak = (card := card_named(self._world.device_name)) and card.flops
        for name, done in flops.items():
            if peak and (elapsed := seconds.get(f"update_{name}")):
                metrics |= {f"perf/{k}/{name}": n / elapsed / ranks / peak for k, n in done.items()}
        metrics |= {name: max(each[name] for each in memory) / GIB for name in memory[0]}
        return metrics | self.take_phases()

    def _memory(self) -> dict[str, float]:
        memory: dict[str, float] = {"perf/cpu_memory_used_gb": psutil.virtual_memory().used}
        if self._on_gpu:
            free, total = torch.cuda.mem_get_info()
            training = max(peak for phase, peak in self._peaks.items() if phase != "gen")
            self._peak_allocated = max(self._peak_allocated, *self._peaks.values())
            memory |= {f"memory/peak_gb/{phase}": peak for phase, peak in self._peaks.items()}
            memory |= {
                "perf/max_memory_allocated_gb": self._peak_allocated,
                "perf/max_memory_reserved_gb": torch.cuda.max_memory_reserved(),
                "memory/training_peak_gb": training,
                "memory/device_used_gb": total - free,
            }
        return memory
