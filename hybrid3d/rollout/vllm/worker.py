"""vLLM's worker, on lent memory and without the warm-ups of kernels that hybrid3d never runs."""

from contextlib import nullcontext
from typing import Any

from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes

from hybrid3d.rollout.vllm.bursts import BurstWorker
from hybrid3d.rollout.vllm.data_parallel import AnnouncingWorker
from hybrid3d.rollout.vllm.groups import share_experts
from hybrid3d.rollout.vllm.memory import AllocateFromCache, lent_memory
from hybrid3d.rollout.vllm.sampler import OnePassSampler


class LentWorker(BurstWorker, AnnouncingWorker, Worker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        share_experts()

    def _maybe_get_memory_pool_context(self, tag: str) -> Any:
        memory = lent_memory.get(None)  # The switch benchmark's baseline is lent none.
        if memory and tag == "kv_cache":
            return AllocateFromCache(memory.cache)
        return nullcontext()

    def determine_available_memory(self) -> int:
        """Return the size of the lent cache, which needs no profiling."""
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Install our sampler. `warm_up.py` captures the graphs, and warms up what will run."""
        self.model_runner.sampler.__class__ = OnePassSampler
        return CompilationTimes(language_model=0.0, encoder=0.0)
