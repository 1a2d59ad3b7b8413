"""The `megatron` strategy uses Megatron's DDP with its distributed optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from hybrid3d.job.role import Role
from hybrid3d.models.pieces import ParamShard
from hybrid3d.parallel_state.world import World
from hybrid3d.reshard.placement import align
from hybrid3d.training.layers.model import PackedModel
from hybrid3d.training.megatron_private import accumulate_in_products, optimizer_shards
from hybrid3d.training.strategies.base import DataParallelStrategy
from hybrid3d.training.strategies.optimizer import Optimizer, Shard


class DDPStrategy(DataParallelStrategy):
    """Each DP rank has all of the weights and gradients, and a part of the optimizer's state."""

    def __init__(self, role: Role, config: Any, world: World) -> None:
        super().__init__(role, config, world)
        own = role.layout.own_stages(world.rank)
        self.stages = self.wrapped = [PackedModel(role, config, s, world) for s in own]
        self.param_shards = {
            p: param_shard
            for stage in self.stages
            for p, param_shard in stage.param_shards().items()
        }
        self._config, self._gather_pending = config, False
        for parameter, param_shard in self.param_shards.items():
            # Megatron's gradient norm reads this, but only its random initialization sets it.
            parameter.tensor_model_parallel = not param_shard.replicated  # type: ignore[attr-defined]
            parameter.requires_grad_(role.trains(param_shard.name))
        if not role.training:
            self.owners = list(self.param_shards)
            return
        if not role.model.lora:
            for stage in self.stages:
                accumulate_in_products(stage.decoder)
        # The gather waits for each module to run, which the tower does only where there are images.
        self._overlap_gather = role.training.megatron.overlap_param_gather and not role.trains_tower
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=role.training.megatron.overlap_grad_reduce,
            overlap_param_gather=self._overlap_gather,
        )
        self.wrapped = [DistributedDataParallel(config, settings, s) for s in self.stages]
        self._buffers = [b for s in self.wrapped for b in s.buffers + s.expert_parallel_buffers]
        self.owners = [buffer.param_data for buffer in self._buffers]
        self._offsets = [{p: at[0] for p, at in b.param_index_map.items()} for b in self._buffers]
        if frozen := [parameter for parameter in self.param_shards if not parameter.requires_grad]:
            buffer, offsets = _flattened(frozen[::-1])  # in the order of Megatron's own buffers
            self.owners.insert(0, buffer)
            self._offsets.insert(0, offsets)
        self._free_gradients()
        no_sync = [stage.no_sync for stage in self.wrapped]
        config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]

    def make_optimizer(self) -> Optimizer:
        trained = self.role.training
        assert trained
        overlap = self._overlap_gather
        settings = OptimizerConfig(
            lr=trained.optim.lr,
            adam_beta1=trained.optim.betas[0],
            adam_beta2=trained.optim.betas[1],
            adam_eps=trained.optim.eps,
            bf16=self._config.params_dtype == torch.bfloat16,
            params_dtype=self._config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=overlap,
        )
        # Otherwise the optimizer state could land in the freed gradients' segment and pin it.
        torch.cuda.empty_cache()
        chain = get_megatron_optimizer(settings, self.wrapped, use_gloo_process_groups=False)
        # If only experts have adapters, Megatron's optimizer of the dense weights is an empty stub.
        chain.chained_optimizers = [o for o in chain.chained_optimizers if not o.is_stub_optimizer]
        # A first all-reduce makes NCCL allocate its buffers now, not at training's memory peak.
        for each in chain.chained_optimizers:
            group = each.get_grad_stats_parallel_group()
            dist.all_reduce(torch.zeros(1, device=self.world.device), group=group)

        def norm() -> float:
            chain.prepare_grads()
            return chain.get_grad_norm()

        def apply() -> None:
            chain.step_with_ready_grads()
            self._gather_pending = overlap

        shards = [Shard(*shard) for shard in optimizer_shards(chain)]
        offload = self.role.optimizer_offloaded
        return Optimizer(shards, trained.optim, offload, self.world.device, norm, apply)

    @contextmanager
    def gradients(self) -> Iterator[None]:
        try:
            for stage in self.wrapped:
                stage.restore_grad_buffers(synchronize=False)
            yield
        finally:
            self._free_gradients()

    def _free_gradients(self) -> None:
        for stage in self.wrapped:  # Emptying the cache would unmap memory, which is slow.
            stage.offload_grad_buffers(synchronize=False, empty_cache=False)

    def contiguous_bytes(self) -> int:
        return sum(buffer.grad_data.nbytes for buffer in self._buffers)

    def zero_gradients(self) -> None:
        for stage in self.wrapped:
            stage.zero_grad_buffer()
        # An interrupted pass may have left a `grad` that was never added to `main_grad`.
        for parameter in self.param_shards:
            parameter.grad = None

    def finish_pass(self, backward: bool) -> None:
        if backward:
            self._gather_pending = False  # The pass gathered each weight before using it.
            finalize_model_grads(self.wrapped)

    def can_repeat_a_pass(self) -> bool:
        layout, trained = self.role.layout, self.role.training
        overlaps = trained and trained.megatron.overlap_grad_reduce
        return (
            max(layout.tp, layout.cp, layout.pp, layout.ep, layout.expert_tp) == 1 and not overlaps
        )

    def finish_param_sync(self) -> None:
        """Complete the all-gather of updated weights that `overlap_param_gather` deferred."""
        if self._gather_pending:
            for stage in self.wrapped:
                stage.start_param_sync(force_sync=True)
            self._gather_pending = False

    def offsets(self) -> list[list[tuple[ParamShard, int]]]:
        return [[(self.param_shards[p], at) for p, at in each.items()] for each in self._offsets]


def _flattened(parameters: list[Tensor]) -> tuple[Tensor, dict[Tensor, int]]:
    """Move parameters that have no values yet into one new buffer; return it and their offsets."""
    shapes = [parameter.shape for parameter in parameters]
    *starts, size = accumulate((align(shape.numel()) for shape in shapes), initial=0)
    for parameter in parameters:
        parameter.data = parameter.data.new_empty(0)
    torch.cuda.empty_cache()
    buffer = parameters[0].data.new_zeros(size)
    for parameter, start, shape in zip(parameters, starts, shapes, strict=True):
        parameter.data = buffer[start : start + shape.numel()].view(shape)
    return buffer, dict(zip(parameters, starts, strict=True))
