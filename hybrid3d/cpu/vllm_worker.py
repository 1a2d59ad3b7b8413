"""This is the worker that a GPU runs, with the same model runner, set up for a CPU."""

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.workspace import init_workspace_manager

from hybrid3d.rollout.vllm.worker import LentWorker


class PlainCpuWorker(LentWorker):
    def _validate_triton(self) -> None:
        """Accept having no Triton, as `vllm_runner.py` has twins of the runner's kernels."""

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        init_workspace_manager(self.device)
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)
