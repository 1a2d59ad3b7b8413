"""What vLLM is started with: its arguments, and the size of its KV cache."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from hybrid3d.config.schema import Rollout
from hybrid3d.config.vllm_arguments import active_arguments
from hybrid3d.errors import InputError
from hybrid3d.job.decoding import fp8_cache_refusal, max_pass_rows, why_no_drafts, why_vllm_decodes
from hybrid3d.job.role import Role
from hybrid3d.parallel_state.cluster import GIB
from hybrid3d.parallel_state.layout import GenerationLayout
from hybrid3d.parallel_state.world import World
from hybrid3d.planner.kv_cache import BLOCK_TOKENS, blocks_of, cache_bytes_for, working_bytes
from hybrid3d.planner.tower import generation_bytes
from hybrid3d.rollout.vllm.memory import LOAD_FORMAT
from hybrid3d.rollout.vllm.models import RECURRENT_ARGUMENTS

log = logging.getLogger(__name__)

WORKERS = {
    "cuda": "hybrid3d.rollout.vllm.worker.LentWorker",
    "cpu": "hybrid3d.cpu.vllm_worker.PlainCpuWorker",
}
UTILIZATION = "actor_rollout_ref.rollout.gpu_memory_utilization"


def graph_sizes(sequences: int) -> list[int]:
    """List the batch sizes that get a CUDA graph. They are dense where padding would cost most."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, sequences, 32)]
    return [size for size in sizes if size < sequences] + [sequences]


@dataclass(frozen=True)
class Settings:
    """The settings of a rank's vLLM engine, which stay fixed for the whole job."""

    config: Rollout
    actor: Role
    layout: GenerationLayout
    max_sequences: int
    stop_ids: list[int]
    dtype: torch.dtype
    world: World
    decode: Callable[[Sequence[int]], str] | None = None  # for stop strings

    def __post_init__(self) -> None:
        if self.config.fp8_cache and (reason := self.why_vllm_decodes):
            raise InputError(fp8_cache_refusal(reason))

    @property
    def peer_access(self) -> bool:
        """Whether vLLM may all-reduce through its ranks' memory, instead of through NCCL."""
        refused = self.config.engine_kwargs.vllm.get("disable_custom_all_reduce")
        return self.world.has_peer_access(self.layout.groups()) and not refused

    @property
    def why_vllm_decodes(self) -> str | None:
        """The reason why vLLM's decode step runs, or None if ours does."""
        dtype = str(self.dtype).removeprefix("torch.")
        on_gpu = self.world.device.type == "cuda"
        return why_vllm_decodes(self.config, self.actor.model, dtype, on_gpu)

    @property
    def allows_drafts(self) -> bool:
        """Whether the job may draft, provided that our decode step runs on this device."""
        return not why_no_drafts(self.config, self.actor.model, self.layout)

    @property
    def draft_tokens(self) -> int:
        """The most tokens that are drafted for a response in one pass."""
        if self.why_vllm_decodes or not self.allows_drafts:
            return 0
        # On a CPU they seldom pay, and a resumed run would round otherwise than an unbroken one.
        if self.world.device.type == "cpu" and not self.config.asks_for_drafts:
            return 0
        return self.config.speculative_tokens

    @property
    def max_rows(self) -> int:
        """The most rows of a decode pass, drafts included."""
        return max_pass_rows(self.max_sequences, self.draft_tokens)

    @property
    def cache_item_bytes(self) -> int:
        return self.config.cache_item_bytes(self.dtype.itemsize)

    def cache_bytes(self, weight_bytes: int, reserved: int, routing_bytes: int) -> int:
        """Return a KV cache size in bytes that leaves `reserved` bytes free. A collective.

        If expert routing is recorded, each cached token needs `routing_bytes` more.
        """
        config, world = self.config, self.world
        model, tp = self.actor.model, self.layout.tp
        item_bytes = self.cache_item_bytes
        sequences = self.max_sequences
        if world.device.type == "cuda":
            torch.cuda.empty_cache()
            world.barrier()  # ranks that share a card have all made their resident state
            free, total = (n // world.ranks_on_device for n in torch.cuda.mem_get_info())
            tokens = config.max_num_batched_tokens
            batch = tokens, self.max_rows, self.layout.dp
            room = free - working_bytes(model, tp, self.dtype.itemsize, *batch)
            room -= generation_bytes(model, self.dtype.itemsize, tokens, config.max_model_len)
        else:
            room = total = (
                os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // world.local_size
            )
        useful = cache_bytes_for(model, tp, item_bytes, sequences, config.max_model_len)
        allowed = int(config.gpu_memory_utilization * total) - weight_bytes
        wish = config.engine_kwargs.vllm.get("kv_cache_memory_bytes") or min(useful, allowed)
        room -= reserved
        if routing_bytes:  # its table has a row for each slot of the cache
            per_token = model.cached_per_token(tp) * item_bytes
            room = room * per_token // (per_token + routing_bytes)
        wish, size = world.minimum(wish), world.minimum(min(wish, room))
        if size < (least := cache_bytes_for(model, tp, item_bytes, 1, config.max_model_len)):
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

    @contextmanager
    def arguments(self, cache_bytes: int) -> Iterator[dict[str, Any]]:
        """Yield the keywords for vLLM's `EngineArgs`, which are valid until the block ends.

        The model's folder in them has only a config.json, so that no other file can steer vLLM.
        """
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.actor.model.vllm_config()))
            yield self._arguments(folder, cache_bytes)

    def _arguments(self, folder: str, cache_bytes: int) -> dict[str, Any]:
        config, sequences = self.config, self.max_sequences
        on_gpu, recurrent = self.world.device.type == "cuda", self.actor.model.recurrent
        if recurrent:  # With CUDA graphs, vLLM refuses more sequences than it has blocks.
            block = blocks_of(self.actor.model, self.layout.tp, self.cache_item_bytes)
            sequences = min(sequences, cache_bytes // block.bytes // 2)  # Each needs two at least.
        arguments = {
            "model": folder,
            "dtype": self.dtype,
            "max_model_len": config.max_model_len,
            "max_num_seqs": sequences,
            "max_num_batched_tokens": config.max_num_batched_tokens,
            "enable_chunked_prefill": config.enable_chunked_prefill,
            "enable_prefix_caching": config.enable_prefix_caching,
            "block_size": BLOCK_TOKENS,
            # Our decode step has graphs of its own.
            "enforce_eager": config.enforce_eager or not on_gpu or not self.why_vllm_decodes,
            # Graphs of whole decode steps, without torch.compile, which slows every start.
            "compilation_config": {
                "mode": 0,
                "cudagraph_mode": "FULL_DECODE_ONLY",
                "cudagraph_capture_sizes": graph_sizes(sequences),
            },
            "disable_custom_all_reduce": not self.peer_access,
            "disable_log_stats": config.disable_log_stats,
            "use_tqdm_on_load": False,
        }
        fixed: dict[str, Any] = {"disable_sliding_window": False}
        if config.fp8_cache:
            fixed["kv_cache_dtype"] = "fp8"
            # On Hopper vLLM would change to version 4, which compiles for each new batch shape.
            if on_gpu and torch.cuda.get_device_capability()[0] == 9:
                fixed["attention_config"] = {"flash_attn_version": 3}
        if on_gpu and (tower := self.actor.model.tower) and tower.bidirectional:
            # FlashAttention lets an image's tokens see each other only in version 4.
            arguments["attention_backend"] = "TRITON_ATTN"
        if recurrent:
            arguments |= RECURRENT_ARGUMENTS
            fixed |= {"enable_prefix_caching": False, "mamba_block_size": None}
        return (
            arguments
            | active_arguments(config.engine_kwargs.vllm)
            | fixed
            | {
                "tensor_parallel_size": self.layout.tp,
                "distributed_executor_backend": "external_launcher",
                "worker_cls": WORKERS[self.world.device.type],
                "scheduler_cls": "hybrid3d.rollout.vllm.bursts.BurstScheduler",
                "data_parallel_size": self.layout.dp,
                "all2all_backend": "allgather_reducescatter",
                "enable_expert_parallel": self.layout.whole_experts,
                "moe_backend": "triton",  # others reorder the experts' weights
                "load_format": LOAD_FORMAT,
                "kv_cache_memory_bytes": cache_bytes,
                "enable_extensible_kv_cache": False,
                "gpu_memory_utilization": 1e-4,  # vLLM wants this much free, though it takes none
                "skip_tokenizer_init": True,
                "generation_config": "vllm",
                "logprobs_mode": "raw_logprobs",
            }
        )
