"""Starts vLLM on our memory and process groups, through its private names.

Check it on an upgrade, together with the other files that extend vLLM: bursts.py, sampler.py,
data_parallel.py, fused_decode.py, fused_model.py, lora.py, routing.py and vllm_models.py.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from vllm import EngineArgs, LLMEngine
from vllm.config import ParallelConfig
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu_worker import Worker

from hybrid3d.models.lora import is_adapter
from hybrid3d.parallel_state.layout import GenerationLayout
from hybrid3d.rollout import fused_model
from hybrid3d.rollout.bursts import BurstWorker
from hybrid3d.rollout.data_parallel import AnnouncingWorker
from hybrid3d.rollout.fused_decode import FusedDecode
from hybrid3d.rollout.lora import Adapter, attach_adapters
from hybrid3d.rollout.routing import RoutingLog
from hybrid3d.rollout.sampler import OnePassSampler

log = logging.getLogger(__name__)

LOAD_FORMAT = "hybrid3d"
# vLLM has these small parameters in another form than the trainer, so they are copied to it.
IN_FP32 = ".A_log", ".mlp.gate.weight"
SUMMED_OVER_TP = ".w2_bias"  # Each rank adds all of it, so each gets zeros around its own slice.


class Memory(NamedTuple):
    weights: dict[str, Tensor]
    cache: Tensor
    routing: RoutingLog | None
    fused_decode_sizes: list[int]  # the batch sizes of its CUDA graphs; with none, vLLM decodes
    copies: dict[str, Tensor]  # The loader adds vLLM's own copy of each weight that needs one.
    adapters: dict[str, Adapter]


# vLLM builds its loader and worker from their names, so this is how they learn of the memory.
_memory: ContextVar[Memory] = ContextVar("memory")


@contextmanager
def starting_on(memory: Memory) -> Iterator[None]:
    """Make an engine that starts inside this context use `memory` for its weights and KV cache."""
    token = _memory.set(memory)
    try:
        yield
    finally:
        _memory.reset(token)


def stay_on_this_stream() -> None:
    """Keep vLLM on the current CUDA stream.

    Unless it has seen a stream being set, vLLM moves the whole process to a new one. The allocator
    keeps free memory by stream, so training could then not reuse the memory of vLLM's KV cache.
    """
    torch.cuda.set_stream(torch.cuda.current_stream())


def make_groups(layout: GenerationLayout, device: torch.device, peer_access: bool) -> None:
    """Give vLLM our TP groups in place of its contiguous ones. The first call is a collective.

    Without `peer_access`, vLLM's all-reduces go through NCCL, not through each other's memory.
    """
    if parallel_state.model_parallel_is_initialized():
        return
    size, local_rank, backend = dist.get_world_size(), device.index or 0, dist.get_backend()
    parallel_state.set_custom_all_reduce(peer_access)
    if not peer_access:  # vLLM would try symmetric memory even across nodes.
        os.environ["VLLM_ALLREDUCE_USE_SYMM_MEM"] = "0"
    parallel_state.init_distributed_environment(
        size, dist.get_rank(), "env://", local_rank, backend
    )
    make = parallel_state.init_model_parallel_group
    alone = make([[rank] for rank in range(size)], local_rank, backend, group_name="alone")
    parallel_state._TP = parallel_state._EP = make(
        layout.groups(), local_rank, backend, group_name="tp"
    )
    parallel_state._PP = parallel_state._DP = parallel_state._DCP = parallel_state._PCP = alone
    if layout.dp > 1:
        ranks = torch.arange(size).view(-1, layout.dp, layout.tp)
        of_dp, of_ep = ranks.mT.flatten(0, 1).tolist(), ranks.flatten(1).tolist()
        parallel_state._DP = make(of_dp, local_rank, backend, group_name="dp")
        parallel_state._EP = ep = make(of_ep, local_rank, backend, group_name="ep")
        assert ep.device_communicator
        ep.device_communicator.all2all_manager = AgRsAll2AllManager(ep.cpu_group)


class _WholeRowsToExperts(ParallelConfig):
    """Keeps vLLM from splitting a replica's tokens over its TP ranks before the experts.

    It would then hold shared experts whole on every rank, and route only a part of the tokens.
    """

    use_sequence_parallel_moe = property(lambda _: False)


def start_engine(arguments: dict[str, Any]) -> LLMEngine:
    """Start vLLM with these keywords of its `EngineArgs`."""
    settings, rank = EngineArgs(**arguments), os.environ["RANK"]
    # vLLM finds its DP rank by dividing RANK, as if the job had only one group of replicas.
    os.environ["RANK"] = str(
        int(rank) % (settings.tensor_parallel_size * settings.data_parallel_size)
    )
    try:
        config = settings.create_engine_config()
    finally:
        os.environ["RANK"] = rank
    if settings.data_parallel_size > 1:
        config.parallel_config.__class__ = _WholeRowsToExperts
    return LLMEngine.from_vllm_config(config, disable_log_stats=settings.disable_log_stats)


@register_model_loader(LOAD_FORMAT)
class BindingLoader(BaseModelLoader):
    """Binds each of vLLM's parameters to a view of the trainer's memory, and loads no files."""

    def download_model(self, model_config: Any) -> None:
        """Do nothing, since the weights come from the trainer's memory and not from files."""

    def load_model(self, *arguments: Any, **options: Any) -> nn.Module:
        def drop_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            if type(module) is not nn.Linear:  # which goes on to draw random values into it
                parameter.data = parameter.data.new_empty(()).expand(parameter.shape)

        with register_module_parameter_registration_hook(drop_memory) as self._dropping:
            model = super().load_model(*arguments, **options)
        memory = _memory.get()
        bound = {w.untyped_storage().data_ptr() for w in memory.weights.values()}
        bound |= {copy.untyped_storage().data_ptr() for copy in memory.copies.values()}
        for name, parameter in model.named_parameters():  # Derived parameters must be views too.
            if parameter.untyped_storage().data_ptr() not in bound:
                raise RuntimeError(f"vLLM made its own {name}, which no update would reach")
        attach_adapters(model, memory.adapters)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        self._dropping.remove()
        bind(model, _memory.get())


def bind(model: nn.Module, memory: Memory) -> None:
    """Make vLLM's parameters views of the weights, and note the few that must be copies."""
    parameters = dict(model.named_parameters())
    weights = {name: weight for name, weight in memory.weights.items() if not is_adapter(name)}
    if unmatched := parameters.keys() ^ weights.keys():
        raise RuntimeError(f"the switch and vLLM disagree on having {', '.join(sorted(unmatched))}")
    for name, parameter in parameters.items():
        weight = weights[name]
        if (parameter.shape, parameter.dtype) == (weight.shape, weight.dtype):
            parameter.data = weight
            continue
        parameter.data = copy = weight.new_zeros(parameter.shape, dtype=parameter.dtype)
        if name.endswith(SUMMED_OVER_TP):
            tp = parallel_state.get_tp_group()
            copy = copy.chunk(tp.world_size, dim=-1)[tp.rank_in_group]
        if copy.shape != weight.shape or not name.endswith((SUMMED_OVER_TP, *IN_FP32)):
            raise RuntimeError(f"vLLM's {name} is {parameter.dtype} {tuple(parameter.shape)}")
        memory.copies[name] = copy.copy_(weight)


class _AllocateFromCache(TorchFunctionMode):
    """Serves vLLM's KV cache allocations from `cache`, by intercepting `torch.zeros`.

    Both model runners allocate the KV cache, and nothing else, as zeros of int8.
    """

    def __init__(self, cache: Tensor) -> None:
        super().__init__()
        self._free = cache.view(torch.int8)

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if getattr(function, "__name__", "") != "zeros" or options.get("dtype") != torch.int8:
            return function(*arguments, **options)
        part, self._free = self._free.split([arguments[0], len(self._free) - arguments[0]])
        # vLLM places recurrent states by their offset in the storage, so each part needs its own.
        start = part.storage_offset()
        return part.new_empty(0).set_(part.untyped_storage()[start : start + len(part)]).zero_()


class LentCache:
    """A mixin for vLLM's workers that puts the KV cache into memory shared with training.

    If expert routing is recorded, it also attaches the `RoutingLog` before graphs are captured.
    """

    def compile_or_warm_up_model(self: Any) -> Any:
        if (memory := _memory.get(None)) and memory.routing:
            memory.routing.attach(self.get_model(), self.model_runner.kv_cache_config)
        return super().compile_or_warm_up_model()  # type: ignore[misc]

    def _maybe_get_memory_pool_context(self, tag: str) -> Any:
        memory = _memory.get(None)
        return _AllocateFromCache(memory.cache) if memory and tag == "kv_cache" else nullcontext()


class GpuWorker(LentCache, BurstWorker, AnnouncingWorker, Worker):
    def compile_or_warm_up_model(self) -> Any:
        runner, memory = self.model_runner, _memory.get(None)
        fused = None
        sizes = memory.fused_decode_sizes if memory else []
        if sizes:
            fused_model.fuse_zero_centered_norms(runner.get_model())
        if sizes and self.use_v2_model_runner and fused_model.supports(runner.get_model()):
            fused = FusedDecode(runner, sizes)
            runner.capture_model = fused.capture
        log.info(f"decoding with {'hybrid3d' if fused else 'vLLM'}'s kernels")
        result = super().compile_or_warm_up_model()  # Warm-up requests need vLLM's full sampler.
        if type(runner.sampler) is Sampler:  # Only model runner V2 has this.
            runner.sampler.__class__ = OnePassSampler
        if fused:
            del runner.capture_model
            self.fused_burst = fused.run
        return result


class Internals:
    """Exposes the parts of a running engine that vLLM has no public interface for."""

    def __init__(self, engine: Any) -> None:
        self._core, self._outputs = engine.engine_core.engine_core, engine.output_processor
        self.worker = self._core.model_executor.driver_worker.worker
        self.runner = self.worker.model_runner
        self.model, self.scheduler = self.runner.get_model(), self._core.scheduler

    def cache_usage(self) -> float:
        return self.scheduler.kv_cache_manager.usage

    def cached_tokens(self, name: str) -> int:
        """Return how many of a running request's prompt tokens the prefix cache supplied."""
        return self._outputs.request_states[name].num_cached_tokens

    def cache_tensors(self) -> list[Tensor]:
        by_layer = (each if isinstance(each, list) else [each] for each in self.runner.kv_caches)
        return [tensor for tensors in by_layer for tensor in tensors]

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
        """Stop the engine, and keep the process groups."""
        self.worker.fused_burst = None
        self.runner.shutdown()
        type(current_platform)._global_graph_pool = None  # The pool dies with its last graph.
