"""vLLM's CPU worker, without its tuning of threads and memory, which needs compiled code."""

from typing import Any

import torch
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker

from hybrid3d.rollout.vllm_private import LentCache


class PlainCpuWorker(LentCache, CPUWorker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        Worker.__init__(self, *arguments, **options)

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self.model_runner = CPUModelRunner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes
