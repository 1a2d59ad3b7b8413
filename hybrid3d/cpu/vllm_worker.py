"""This is vLLM's CPU worker without its thread and memory tuning, which needs compiled code."""

from typing import Any

import torch
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker

from hybrid3d.rollout.bursts import BurstWorker
from hybrid3d.rollout.data_parallel import AnnouncingWorker
from hybrid3d.rollout.vllm_private import LentCache


class _DummyGenerator(torch.Generator):
    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> "_DummyGenerator":
        return self


class PlainCpuRunner(CPUModelRunner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # vLLM's CPU sampler ignores all seeds in a batch that also has a greedy request.
        sampler = self.sampler.topk_topp_sampler
        sampler.forward = sampler.forward_native

    def sample_tokens(self, *arguments: Any) -> Any:
        """Sample without advancing the generators of requests that are still in prefill.

        vLLM samples for those too and then rewinds their generators, which only CUDA supports.
        """
        generators, unfinished = self.input_batch.generators, self.discard_request_mask.np
        own = {index: generator for index, generator in generators.items() if unfinished[index]}
        generators.update(dict.fromkeys(own, _DummyGenerator()))
        try:
            return super().sample_tokens(*arguments)
        finally:
            generators.update(own)


class PlainCpuWorker(LentCache, BurstWorker, AnnouncingWorker, CPUWorker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        Worker.__init__(self, *arguments, **options)

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self.model_runner = PlainCpuRunner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes
