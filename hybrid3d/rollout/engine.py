"""Generation: the official vLLM in this rank's process, on weights and a cache that it is lent."""

import gc
import logging
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from hybrid3d.config.schema import Rollout
from hybrid3d.errors import InputError
from hybrid3d.job.role import Role
from hybrid3d.parallel_state.cluster import GIB
from hybrid3d.parallel_state.layout import GenerationLayout
from hybrid3d.parallel_state.world import World
from hybrid3d.planner.kv_cache import cache_bytes_for, working_bytes
from hybrid3d.rollout import vllm_private
from hybrid3d.rollout.requests import Request, Response
from hybrid3d.rollout.routing import RoutingLog

log = logging.getLogger(__name__)

WORKERS = {
    "cuda": "hybrid3d.rollout.vllm_private.GpuWorker",
    "cpu": "hybrid3d.cpu.vllm_worker.PlainCpuWorker",
}
VLLM_COUNTERS = [
    f"vllm:{name}"
    for name in ("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits")
]
TAIL = 0.05  # the last responses of a batch, whose share of the time is reported
UTILIZATION = "actor_rollout_ref.rollout.gpu_memory_utilization"


class Settings(NamedTuple):
    config: Rollout
    layout: GenerationLayout
    max_sequences: int
    stop_ids: list[int]


def graph_sizes(sequences: int) -> list[int]:
    """Batch sizes to capture: dense where padding would cost most, and up to the largest."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, sequences, 32)]
    return [size for size in sizes if size < sequences] + [sequences]


class VllmRollout:
    def __init__(self, actor: Role, settings: Settings, dtype: torch.dtype, world: World) -> None:
        self._actor, self._settings, self._dtype, self._world = actor, settings, dtype, world
        self._config = settings.config
        accepted = {field.name for field in fields(EngineArgs)}
        if unknown := sorted(self._config.engine_kwargs.vllm.keys() - accepted):
            key = f"actor_rollout_ref.rollout.engine_kwargs.vllm.{unknown[0]}"
            raise InputError(f"{key}: this version of vLLM has no such argument")
        refused = self._config.engine_kwargs.vllm.get("disable_custom_all_reduce")
        self._peer_access = world.has_peer_access(settings.layout.groups()) and not refused
        self._active: dict[str, str] = {}  # our names of unfinished requests, and vLLM's
        self._routing = RoutingLog(actor.model, world.device) if actor.replay_routing else None
        self._peak_usage = self._tail_share = 0.0

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        """Each request's index and response, as it finishes. A collective over the replica."""
        # vLLM makes millions of objects, and looking for cycles among them leaves the GPU idle.
        usual = gc.get_threshold()
        gc.set_threshold(100_000)
        try:
            yield from self._generate(requests)
        finally:
            gc.set_threshold(*usual)

    def _generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        start = time.perf_counter()
        # The model divides its logits by the temperature, not the sampler. So vLLM's raw log-probs
        # are the trainer's: after the temperature, and before top-k and top-p.
        temperature = max((request.temperature for request in requests), default=0) or 1.0
        self.internals.model.logits_processor.scale = 1 / temperature
        for index, request in enumerate(requests):
            prompt = tokens_input(request.prompt.tolist())
            sampling = self._sampling(request, temperature)
            self._active[str(index)] = self.engine.add_request(str(index), prompt, sampling)
        log_probs = self.internals.scheduler.log_probs
        tail_start = time.perf_counter()
        while self._active:
            in_tail = len(self._active) <= TAIL * len(requests)
            finished = self.engine.step()
            self._world.watchdog.beat()
            self._peak_usage = max(self._peak_usage, self.internals.cache_usage())
            for output in finished:
                ids = np.array(output.outputs[0].token_ids, np.int32)
                name = self._active.pop(output.request_id)
                values = np.concatenate(log_probs.pop(name))[: len(ids)]
                routing = self._routing.take(name) if self._routing else None
                yield (
                    int(output.request_id),
                    Response(ids, values, routing, output.outputs[0].finish_reason == "length"),
                )
            tail_start = tail_start if in_tail else time.perf_counter()
        self._finish_passes()  # a whole burst may be under way, past the last stop token
        end = time.perf_counter()
        self._tail_share = (end - tail_start) / (end - start)

    def _finish_passes(self) -> None:
        while self.internals.busy():
            self.engine.step()

    def _sampling(self, request: Request, applied_temperature: float) -> SamplingParams:
        return SamplingParams(
            temperature=request.temperature / applied_temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            seed=request.seed,
            max_tokens=request.max_tokens,
            ignore_eos=self._config.ignore_eos,
            stop_token_ids=[] if self._config.ignore_eos else list(self._settings.stop_ids),
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
        )

    def take_metrics(self) -> dict[str, float]:
        usage, self._peak_usage = self._peak_usage, 0.0
        scheduler = self.internals.scheduler
        metrics = {"kv_cache_usage_max": usage, "tail_share": self._tail_share}
        metrics["preemptions"], scheduler.preemptions = scheduler.preemptions, 0
        if not self._config.disable_log_stats:
            counters = (m for m in self.engine.get_metrics() if m.name in VLLM_COUNTERS)
            metrics |= {m.name.replace(":", "/"): m.value for m in counters}
        return {f"rollout/{name}": value for name, value in metrics.items()}

    # What the sharding manager uses.

    def connect(self) -> None:
        """Make vLLM's process groups, which take memory of their own. A collective."""
        if self._world.device.type == "cuda":
            vllm_private.stay_on_this_stream()
        groups = self._settings.layout.groups()
        vllm_private.make_groups(groups, self._world.device, self._peer_access)

    def cache_bytes(self, weight_bytes: int, spoken_for: int) -> int:
        """The KV cache's size, the same on all ranks, which leaves `spoken_for` bytes free."""
        config, world = self._config, self._world
        sizes = self._actor.model, self._settings.layout.tp, self._dtype.itemsize
        sequences = self._settings.max_sequences
        if world.device.type == "cuda":
            torch.cuda.empty_cache()
            world.barrier()  # ranks that share a card have all made their resident state
            free, total = (n // world.ranks_on_device for n in torch.cuda.mem_get_info())
            room = free - working_bytes(*sizes, config.max_num_batched_tokens, sequences)
        else:
            room = total = (
                os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // world.local_size
            )
        useful = cache_bytes_for(*sizes, sequences, config.max_model_len)
        allowed = int(config.gpu_memory_utilization * total) - weight_bytes
        wish = config.engine_kwargs.vllm.get("kv_cache_memory_bytes") or min(useful, allowed)
        room -= spoken_for
        if self._routing:  # its table has a row for each slot of the cache
            per_token = self._actor.model.cached_per_token(sizes[1]) * sizes[2]
            room = room * per_token // (per_token + self._routing.bytes_per_token)
        wish, size = world.minimum(wish), world.minimum(min(wish, room))
        if size < (least := cache_bytes_for(*sizes, 1, config.max_model_len)):
            cure = "offload the optimizer or the reference, or use more GPUs"
            raise InputError(
                f"one sequence needs {least / GIB:.2f} GiB of KV cache, and {size / GIB:.2f} GiB "
                f"are left beside {weight_bytes / GIB:.2f} GiB of weights: "
                + (f"raise {UTILIZATION}" if size == wish else cure)
            )
        if size < wish:
            log.warning(
                f"{UTILIZATION} is cut down to what the resident state leaves: "
                f"a KV cache of {size / GIB:.1f} GiB, not {wish / GIB:.1f}"
            )
        return size

    def start(self, weights: dict[str, Tensor], cache: Tensor) -> None:
        vllm_private.import_model_class(self._actor.model.family.causal_class)
        with vllm_private.starting_on(vllm_private.Memory(weights, cache, self._routing)):
            self.engine = LLMEngine.from_engine_args(EngineArgs(**self.arguments(len(cache))))
        self.internals = vllm_private.Internals(self.engine)
        self.internals.scheduler.set_burst(self._config.decode_steps)
        self.internals.scheduler.before_freeing = self._routing and self._routing.keep
        lent = range(cache.data_ptr(), cache.data_ptr() + len(cache))
        if any(tensor.data_ptr() not in lent for tensor in self.internals.cache_tensors()):
            raise RuntimeError("vLLM put its KV cache outside the lent block")
        self._cache_to_zero = cache[:0] if self.internals.ignores_stale_cache() else cache

    def arguments(self, cache_bytes: int) -> dict[str, Any]:
        config, sequences = self._config, self._settings.max_sequences
        on_gpu, family = self._world.device.type == "cuda", self._actor.model.family
        arguments = {
            "model": str(self._actor.folder),
            "dtype": self._dtype,
            "max_model_len": config.max_model_len,
            "max_num_seqs": sequences,
            "max_num_batched_tokens": config.max_num_batched_tokens,
            "enable_chunked_prefill": config.enable_chunked_prefill,
            "enable_prefix_caching": config.enable_prefix_caching,
            "enforce_eager": config.enforce_eager or not on_gpu,
            # Graphs of whole decode steps, without torch.compile, which slows every start.
            "compilation_config": {
                "mode": 0,
                "cudagraph_mode": "FULL_DECODE_ONLY",
                "cudagraph_capture_sizes": graph_sizes(sequences),
            },
            "disable_custom_all_reduce": not self._peer_access,
            "disable_log_stats": config.disable_log_stats,
            "use_tqdm_on_load": False,
            "distributed_timeout_seconds": int(self._world.timeout.total_seconds()),
        }
        return (
            arguments
            | config.engine_kwargs.vllm
            | {
                "hf_overrides": family.for_vllm
                | {"architectures": [family.causal_class], "quantization_config": None},
                "tensor_parallel_size": self._settings.layout.tp,
                "distributed_executor_backend": "external_launcher",
                "worker_cls": WORKERS[self._world.device.type],
                "scheduler_cls": "hybrid3d.rollout.bursts.BurstScheduler",
                "enable_expert_parallel": self._settings.layout.whole_experts,
                "moe_backend": "triton",  # others reorder the experts' weights
                "load_format": vllm_private.LOAD_FORMAT,
                "kv_cache_memory_bytes": cache_bytes,
                "gpu_memory_utilization": 1e-4,  # vLLM wants this much free, though it takes none
                "skip_tokenizer_init": True,
                "generation_config": "vllm",
                "logprobs_mode": "raw_logprobs",
            }
        )

    def wake_up(self) -> None:
        """The weights are new, and training has written all over the cache."""
        if not self.engine.reset_prefix_cache():
            raise RuntimeError("vLLM could not reset its prefix cache")
        self._cache_to_zero.zero_()

    def sleep(self) -> None:
        """Drop unfinished requests, and let vLLM finish all that it has begun."""
        self.engine.abort_request(list(self._active))
        self._active.clear()
        self._finish_passes()
        self.internals.scheduler.log_probs.clear()
        if self._routing:
            self._routing.kept.clear()

    def stop(self) -> None:
        self.internals.shut_down()
        del self.engine, self.internals
        gc.unfreeze()  # vLLM froze the heap, its own objects included
        gc.collect()
