"""Starts and stops vLLM's engine, and reaches the parts that it has no public interface for."""

import gc
import os
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from vllm import EngineArgs, LLMEngine
from vllm.config import ParallelConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform

from hybrid3d.rollout.vllm.groups import renew_custom_all_reduce


def stay_on_this_stream() -> None:
    """Keep vLLM on the current CUDA stream.

    Unless it has seen a stream being set, vLLM moves the whole process to a new one. The allocator
    keeps free memory by stream, so training could then not reuse the memory of vLLM's KV cache.
    """
    torch.cuda.set_stream(torch.cuda.current_stream())


class _NoSequenceParallelMoE(ParallelConfig):
    """Keeps vLLM from splitting a replica's tokens over its TP ranks before the experts.

    It would then hold shared experts whole on every rank, and route only a part of the tokens.
    """

    use_sequence_parallel_moe = property(lambda _: False)


def start_engine(arguments: dict[str, Any]) -> LLMEngine:
    """Start vLLM with these keywords of its `EngineArgs`."""
    gc.freeze()  # vLLM collects garbage several times, and need not search what is imported.
    settings = EngineArgs(**arguments)
    rank = os.environ["RANK"]
    # vLLM finds its DP rank by dividing RANK, as if the job had only one group of replicas.
    ranks_of_vllm = settings.tensor_parallel_size * settings.data_parallel_size
    os.environ["RANK"] = str(int(rank) % ranks_of_vllm)
    try:
        config = settings.create_engine_config()
    finally:
        os.environ["RANK"] = rank
    if settings.data_parallel_size > 1:
        config.parallel_config.__class__ = _NoSequenceParallelMoE
    engine = LLMEngine.from_vllm_config(config, disable_log_stats=settings.disable_log_stats)
    engine.dp_group = None  # Otherwise it runs dummy passes that the other replicas do not expect.
    engine.engine_core._finalizer.detach()  # It would destroy all process groups, training's too.
    return engine


class Internals:
    """Exposes the parts of a running engine that vLLM has no public interface for."""

    def __init__(self, engine: Any) -> None:
        self._core = engine.engine_core.engine_core
        self._outputs = engine.output_processor
        self.worker = self._core.model_executor.driver_worker.worker
        self.runner = self.worker.model_runner
        self.model = self.runner.get_model()
        self.scheduler = self._core.scheduler

    def run_each_size(self) -> None:
        """Run vLLM's model on the most tokens that a pass may have, and on some smaller batches."""
        self.run_largest_pass()
        for size in self.runner.compilation_config.cudagraph_capture_sizes[::4]:
            self.runner._dummy_run(min(size, self.runner.max_num_reqs), uniform_decode=True)

    def capture_graphs(self) -> None:
        """Capture the CUDA graphs of vLLM's own decode step, unless it runs eagerly."""
        if not self.runner.model_config.enforce_eager:
            self.run_largest_pass()  # Capturing fixes the sizes of vLLM's workspaces.
            self.runner.capture_model()

    def run_largest_pass(self) -> None:
        """Grow the experts' workspace to its full size, and tune the recurrent layers' kernels."""
        with set_current_vllm_config(self._core.vllm_config):
            self.runner._dummy_run(self.runner.max_num_tokens, skip_attn=True, is_profile=True)

    def cache_usage(self) -> float:
        return self.scheduler.kv_cache_manager.usage

    def cached_tokens(self, name: str) -> int:
        """Return how many of a running request's prompt tokens the prefix cache supplied."""
        return self._outputs.request_states[name].num_cached_tokens

    def cache_tensors(self) -> list[Tensor]:
        return self.runner.kv_caches

    def attention_layers(self) -> dict[int, Any]:
        """Return the model's layers that cache keys and values, by their indices."""
        layers = self._core.vllm_config.compilation_config.static_forward_context.items()
        return {extract_layer_index(name): x for name, x in layers if isinstance(x, Attention)}

    def ignores_stale_cache(self) -> bool:
        """Say whether attention is unaffected by NaN in KV cache slots that it did not write."""
        layers = self._core.vllm_config.compilation_config.static_forward_context.values()
        # With larger blocks FlashAttention 3 loads whole tiles, and multiplies the rest by zero.
        small_blocks = self._core.vllm_config.cache_config.block_size == 16
        return self.runner.device.type == "cpu" or all(
            small_blocks and getattr(getattr(layer, "impl", 0), "vllm_flash_attn_version", 0) == 3
            for layer in layers
            if isinstance(layer, AttentionLayerBase)
        )

    def busy(self) -> bool:
        """Return whether vLLM still has a request, or an asynchronous step in flight."""
        return self.scheduler.has_requests() or bool(self._core.batch_queue)

    def shut_down(self) -> None:
        """Stop the engine, and keep the process groups. A collective."""
        renew_custom_all_reduce()
        self.worker.fused_decode = None
        # Training would allocate cuBLAS's workspaces again, inside the lent block, and keep them.
        with patch.object(torch._C, "_cuda_clearCublasWorkspaces", lambda: None):
            self.runner.shutdown()
        type(current_platform)._global_graph_pool = None  # The pool dies with its last graph.
