"""The baseline switch gathers each full tensor and loads it into a second copy of the weights."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm import EngineArgs, LLMEngine

from hybrid3d.models.pieces import ParamShard, Region
from hybrid3d.models.shards import training_shards
from hybrid3d.rollout.vllm.internals import Internals
from hybrid3d.training.engine import MegatronEngine


class FullGather:
    """Wakes a stock vLLM engine and loads its weights on entry, and puts it to sleep on exit."""

    def __init__(self, trainer: MegatronEngine, arguments: dict[str, Any]) -> None:
        self._world, layout, model = trainer.world, trainer.role.layout, trainer.role.model
        self._on_gpu = self._world.device.type == "cuda"  # On a CPU, vLLM cannot sleep.
        stock = {"load_format": "dummy", "enable_sleep_mode": self._on_gpu, "scheduler_cls": None}
        stock |= {"worker_cls": "auto"} if self._on_gpu else {}
        self.engine = LLMEngine.from_engine_args(EngineArgs(**arguments | stock))
        self._model, self._shapes = Internals(self.engine).model, model.shapes()
        self._own = {
            param_shard.name: parameter.data
            for parameter, param_shard in trainer.param_shards.items()
        }
        self._dtype = next(iter(trainer.param_shards)).dtype

        def group_by(key: Any) -> Any:
            members: dict[Any, list[int]] = {}
            for rank in range(layout.size):
                members.setdefault((layout.dp_rank(rank), key(rank)), []).append(rank)
            return dist.new_subgroups_by_enumeration(list(members.values()))[0]

        self._tp, self._pp = group_by(layout.pp_rank), group_by(layout.tp_rank)
        self._plan = []  # This lists each parameter's stage and its shard on each TP rank.
        for stage in range(layout.pp):
            first = stage * layout.tp * layout.dp
            shards = [training_shards(model, layout, first + rank) for rank in range(layout.tp)]
            for param_shards in zip(*shards, strict=True):
                if not (model.tied and param_shards[0].name == "output_layer.weight"):
                    self._plan.append((stage, param_shards))
        self.bytes_received = 0
        self.__exit__()

    def weight_bytes(self) -> int:
        """Add up the memory behind vLLM's own parameters."""
        storages = (parameter.untyped_storage() for parameter in self._model.parameters())
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def __enter__(self) -> None:
        self.bytes_received = 0
        if self._on_gpu:
            self.engine.wake_up(["weights"])
        with torch.no_grad():
            self._model.load_weights(self._full_tensors())
        if self._on_gpu:
            self.engine.wake_up(["kv_cache"])
        else:  # On a GPU, sleeping has already reset the prefix cache.
            self.engine.reset_prefix_cache()

    def __exit__(self, *exception: object) -> None:
        if self._on_gpu:
            self.engine.sleep(level=2)  # Level 2 is quicker, as it keeps no copy on the host.

    def _full_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for stage, param_shards in self._plan:
            if stage == self._pp.rank():
                shard = self._own[param_shards[0].name].view(-1)
            else:
                shard = torch.empty(
                    param_shards[0].size, dtype=self._dtype, device=self._world.device
                )
                self.bytes_received += shard.nbytes
            if self._pp.size() > 1:
                dist.broadcast(shard, group=self._pp, group_src=stage)
            shards = shard
            if self._tp.size() > 1 and not param_shards[0].replicated:
                shards = shard.new_empty(len(param_shards) * len(shard))
                dist.all_gather_single(shards, shard, group=self._tp)
                self.bytes_received += shards.nbytes - shard.nbytes
            yield from self._assemble(param_shards, shards.view(-1, len(shard)))

    def _assemble(
        self, param_shards: tuple[ParamShard, ...], shards: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        parts: dict[str, list[tuple[Region, Tensor]]] = {}
        for param_shard, shard in zip(param_shards, shards, strict=False):
            for region, at in param_shard.pieces:
                part = shard[at : at + region.size].view(region.rows, region.columns)
                parts.setdefault(region.name, []).append((region, part))
        for name, found in parts.items():
            by_columns = found[-1][0].left > 0
            tensors = [part for _, part in found]
            whole = torch.cat(tensors, dim=int(by_columns)) if len(tensors) > 1 else tensors[0]
            yield name, whole.view(self._shapes[name])
