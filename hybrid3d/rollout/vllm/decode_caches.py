"""Tells our decode step where in vLLM's caches its rows' sequences are.

Every tensor here keeps its address, which the CUDA graphs have.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import async_tensor_h2d

from hybrid3d.kernels.decode import chunks
from hybrid3d.kernels.decode.attention import Work, chunk_limits
from hybrid3d.kernels.decode.delta_net import States
from hybrid3d.kernels.decode.fp8 import Fp8Format
from hybrid3d.kernels.decode.kv_cache import Rows
from hybrid3d.models.attention import AttentionConfig
from hybrid3d.models.layer import layer_path
from hybrid3d.models.rope import RopeConfig
from hybrid3d.models.rope_table import rope_table
from hybrid3d.models.spec import ModelSpec
from hybrid3d.rollout.decode.mixers import KVCache, StateCache, own_heads


class Shape(NamedTuple):
    """Describes the batch of one CUDA graph."""

    requests: int
    width: int  # rows for each request

    @property
    def rows(self) -> int:
        return self.requests * self.width


class _ChunkTable:
    """Holds the chunks of all attention layers of one `AttentionConfig`."""

    def __init__(
        self, spec: AttentionConfig, window: int | None, shapes: list[Shape], device: torch.device
    ) -> None:
        self._window = window
        heads = own_heads(spec, get_tp_group().world_size)
        self._limits = {s: chunk_limits(s.requests, *heads, s.width) for s in shapes}
        lines = max(chunks.upper_bounds(s.requests, *self._limits[s])[0] for s in shapes)
        rows = max(shape.rows for shape in shapes)
        sizes = [1], [lines, chunks.FIELDS], [rows + 1]
        self.work = Work(*(torch.zeros(size, dtype=torch.int32, device=device) for size in sizes))

    def fill(self, shape: Shape, lengths: np.ndarray, shared_tokens: np.ndarray) -> None:
        wanted, max_rows = self._limits[shape]
        if self._window:
            by_request = chunks.cut_windows(lengths, self._window + shape.width - 1, wanted)
        else:
            by_request = chunks.cut(lengths, shared_tokens, wanted, max_rows)
        table, offsets = chunks.widen(by_request, shape.width)
        offsets = np.pad(offsets, (0, shape.rows + 1 - len(offsets)), "edge")
        for values, buffer in zip((np.r_[len(table)], table, offsets), self.work, strict=True):
            async_tensor_h2d(values.astype(np.int32), out=buffer[: len(values)])


class DecodeCaches:
    """Has each layer's cache in `layers`. All of them read the same `lengths` and `requests`."""

    def __init__(
        self,
        runner: Any,
        model: ModelSpec,
        shapes: list[Shape],
        fp8_formats: Mapping[int, Fp8Format],
    ) -> None:
        """`fp8_formats` goes by the indices of the layers, and is empty without an FP8 cache."""
        self._runner = runner
        self.shapes = shapes
        most_rows = max(shape.rows for shape in shapes)
        self.lengths = torch.zeros(most_rows, dtype=torch.int32, device=runner.device)
        self.requests = torch.zeros_like(self.lengths)
        self.rope_shifts = torch.zeros_like(self.lengths) if model.tower else None
        self._chunk_tables: dict[AttentionConfig, _ChunkTable] = {}
        self._rope_tables: dict[RopeConfig, Tensor] = {}
        # vLLM puts its layers into groups, each of which has a block table.
        groups = runner.kv_cache_config.kv_cache_groups
        self.rows_by_group = [
            Rows(self.lengths, self.requests, table.gpu, self.rope_shifts)
            for table in runner.block_tables.block_tables
        ]
        by_index: dict[int, KVCache | StateCache] = {}
        for group, rows in zip(groups, self.rows_by_group, strict=True):
            for name in group.layer_names:
                index = extract_layer_index(name)
                mixer = model.layers[index].mixer
                if isinstance(mixer, AttentionConfig):
                    blocks = self._blocks(name, group.block_size)
                    fp8 = fp8_formats.get(index)
                    by_index[index] = self._kv_cache(mixer, blocks, fp8, rows)
                else:
                    by_index[index] = StateCache(self._states(name), rows)
        self.layers = [by_index[index] for index in range(model.num_layers)]

    def plan(self, shape: Shape, lengths: np.ndarray, shared_tokens: np.ndarray) -> None:
        """Send the GPU the chunks of sequences of at most these lengths, and empty all rows."""
        for table in self._chunk_tables.values():
            table.fill(shape, lengths, shared_tokens)
        self.lengths.zero_()

    def empty(self) -> None:
        """Leave no row with a sequence, and no chunk to attend to."""
        self.lengths.zero_()
        for table in self._chunk_tables.values():
            table.work.chunk_count.zero_()
            table.work.offsets.zero_()

    def _blocks(self, name: str, block_size: int) -> Tensor:
        blocks = self._runner.kv_caches_by_layer[name]
        if blocks.shape[2] != block_size:
            raise RuntimeError(f"vLLM has split its blocks of {block_size} tokens for {name}")
        return blocks

    def _states(self, name: str) -> States:
        history, recurrent = self._runner.compilation_config.static_forward_context[name].kv_cache
        return States(history.mT if is_conv_state_dim_first() else history, recurrent)

    def _kv_cache(
        self, spec: AttentionConfig, blocks: Tensor, fp8: Fp8Format | None, rows: Rows
    ) -> KVCache:
        runner = self._runner
        window = spec.sliding_window
        if window and window >= runner.max_model_len:  # It hides nothing, so prompts can be shared.
            window = None
        if spec not in self._chunk_tables:
            self._chunk_tables[spec] = _ChunkTable(spec, window, self.shapes, runner.device)
        if spec.rope not in self._rope_tables:
            table = rope_table(spec.rope, runner.max_model_len, runner.device)
            self._rope_tables[spec.rope] = table
        table = self._rope_tables[spec.rope]
        return KVCache(blocks, fp8, table, rows, self._chunk_tables[spec].work, window)


def give_rope_tables_to_prefill(caches: DecodeCaches, vllm_model: torch.nn.Module) -> None:
    """Make vLLM's layers use the trainer's angles. Its own tables are rounded to bf16."""
    for index, cache in enumerate(caches.layers):
        for module in vllm_model.get_submodule(layer_path(index).hf).modules():
            if isinstance(module, RotaryEmbeddingBase) and isinstance(cache, KVCache):
                module.cos_sin_cache = cache.rope_table
