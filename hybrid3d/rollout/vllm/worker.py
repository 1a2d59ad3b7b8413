"""vLLM's worker, on lent memory and without the warm-ups of kernels that hybrid3d never runs."""

from contextlib import nullcontext
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes

from hybrid3d.rollout.vllm.bursts import BurstWorker
from hybrid3d.rollout.vllm.data_parallel import AnnouncingWorker
from hybrid3d.rollout.vllm.memory import AllocateFromCache, lent_memory
from hybrid3d.rollout.vllm.sampler import OnePassSampler


class LentWorker(BurstWorker, AnnouncingWorker, Worker):
    def _maybe_get_memory_pool_context(self, tag: str) -> Any:
        if tag == "kv_cache":
            return AllocateFromCache(lent_memory.get().cache)
        return nullcontext()

    def determine_available_memory(self) -> int:
        """Return the size of the lent cache, which needs no profiling."""
        if not self.model_config.enforce_eager:
            # Capturing graphs fixes the size of vLLM's workspaces, so the largest pass comes first.
            runner = self.model_runner
            with set_current_vllm_config(self.vllm_config):
                runner._dummy_run(runner.max_num_tokens, skip_attn=True, is_profile=True)
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Install our sampler. `Engine.start` captures the graphs and warms up what will run."""
        self.model_runner.sampler.__class__ = OnePassSampler
        return CompilationTimes(language_model=0.0, encoder=0.0)
