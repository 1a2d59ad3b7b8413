"""Times the phases of a step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hybrid3d import progress
from hybrid3d.monitor.boards import Span
from hybrid3d.parallel_state.world import World


class Timer:
    """Times a step's phases. A phase that is opened inside another counts as part of that one."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._on_gpu = world.device.type == "cuda"
        self._is_in_a_phase = False
        self._spans: list[Span] = []
        self.seconds: dict[str, float] = defaultdict(float)  # of each of the step's phases
        self.peaks: dict[str, int] = {}  # of allocated bytes, in each of the step's phases
        self.step_start = 0.0  # when its first phase began

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        if self._is_in_a_phase:
            yield
            return
        start = time.perf_counter()
        wall_clock = time.time()
        if not self.seconds:
            self.step_start = start
            self.peaks = {}
            progress.steps.start_clock()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        with self.untimed(phase):
            yield
            self._world.synchronize()
        seconds = time.perf_counter() - start
        self._spans.append(Span(phase, wall_clock, seconds))
        self.seconds[phase] += seconds
        if self._on_gpu:
            self.peaks[phase] = max(self.peaks.get(phase, 0), torch.cuda.max_memory_allocated())

    @contextmanager
    def untimed(self, phase: str) -> Iterator[None]:
        """Show and watch a phase, and time neither it nor any phase inside it."""
        was_in_a_phase = self._is_in_a_phase
        self._is_in_a_phase = True
        try:
            with self._world.watchdog.watching(phase):
                yield
        finally:
            self._is_in_a_phase = was_in_a_phase

    def take_spans(self) -> list[list[Span]]:
        """Return on rank 0 each rank's timed phases since the last call. All ranks must call it."""
        spans = self._spans
        self._spans = []
        return self._world.gather_on_rank0(spans)

    def take_phases(self) -> dict[str, float]:
        """Return each phase's seconds as a metric. The next phase begins a new step."""
        metrics = {f"timing_s/{phase}": value for phase, value in self.seconds.items()}
        self.seconds.clear()
        return metrics
