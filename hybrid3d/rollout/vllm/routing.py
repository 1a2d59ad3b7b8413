"""Which experts generation chose for each token, for the trainer to replay.

The choices are written by KV cache slot, inside the CUDA graphs, and read once when a request ends.
So decoding does no extra work on the host, and a cached prefix brings its routing along.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.layer import MoERunner
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from hybrid3d.kernels.decode.kv_cache import Rows
from hybrid3d.models.spec import ModelSpec


class RoutingLog:
    def __init__(self, model: ModelSpec, device: torch.device) -> None:
        assert model.moe
        self._layers, self._per_token = model.expert_layers, model.moe.top_k
        self._device = device
        self.bytes_per_token = 2 * len(self._layers) * self._per_token
        self.kept: dict[str, Tensor] = {}

    def attach(self, model: nn.Module, cache: KVCacheConfig) -> None:
        """Allocate a table of expert choices per KV cache slot, and hook the routers to it.

        Call this before CUDA graphs are captured. The table has a spare last block for padding
        tokens, whose slot is -1. The slots are a full attention layer's, as no other keeps all.
        """
        groups = cache.kv_cache_groups
        self._group = [group.manager_cls for group in groups].index(FullAttentionManager)
        group = groups[self._group]
        shape = cache.num_blocks + 1, group.block_size, len(self._layers), self._per_token
        self._table = torch.full(shape, -1, dtype=torch.int16, device=self._device)
        self._slots_of = group.layer_names[0]
        for module in model.modules():
            if isinstance(module, MoERunner):
                module.router.set_capture_fn(self.recorder(module.layer_id))

    def recorder(self, layer: int) -> Callable[[Tensor], None]:
        """Return a function that saves a layer's choices, at the slots in the forward context."""
        column = self._table.flatten(0, 1)[:, self._layers.index(layer)]
        return partial(_record, self._slots_of, column)

    def slot_mapping(self, rows_by_group: Sequence[Rows], count: int) -> dict[str, Tensor]:
        """Return the forward context's slots for the first `count` rows of our decode step."""
        rows = rows_by_group[self._group]
        block_size = self._table.shape[1]
        positions = rows.lengths[:count].long() - 1
        blocks = rows.block_table[rows.requests[:count], positions // block_size]
        slots = blocks * block_size + positions % block_size
        return {self._slots_of: slots.masked_fill_(positions < 0, -1)}

    def keep(self, name: str, blocks_by_group: Sequence[list[int]], tokens: int) -> None:
        """Save the expert choices of a request's first `tokens` before its KV blocks are freed.

        Choices that were saved at an earlier preemption stay, for the tokens beyond those.
        """
        blocks = blocks_by_group[self._group]
        index = torch.tensor(blocks, dtype=torch.int64).to(self._device, non_blocking=True)
        routing = self._table[index].flatten(0, 1)[:tokens]
        if name in self.kept:
            routing = torch.cat([routing, self.kept[name][len(routing) :]])
        self.kept[name] = routing

    def take(self, name: str) -> np.ndarray:
        return self.kept.pop(name).cpu().numpy()


def _record(layer: str, column: Tensor, chosen: Tensor) -> None:
    by_layer = get_forward_context().slot_mapping
    if by_layer and isinstance(by_layer, dict):  # warm-up runs have no cache
        slots = by_layer[layer][: len(chosen)]
        column[slots] = chosen[: len(slots)].to(column.dtype)
