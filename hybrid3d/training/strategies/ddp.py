"""How a model is spread over its data-parallel ranks: what a strategy provides, and Megatron's."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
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
from hybrid3d.training.layers.model import PackedModel
from hybrid3d.training.megatron_private import optimizer_shards
from hybrid3d.training.strategies.optimizer import Optimizer, Shard


class DataParallelStrategy(ABC):
    """Creating one builds the rank's stages, with weights still to be loaded."""

    stages: list[PackedModel]
    wrapped: list[Any]  # the stages, as the pipeline's schedule gets them
    param_shards: dict[
        Tensor, ParamShard
    ]  # the rank's weights; a gradient is the tensor's `main_grad`
    owners: list[Tensor]  # the tensors that own the weights' memory

    def __init__(self, role: Role, config: Any, world: World) -> None:
        self.role, self.world = role, world

    @abstractmethod
    def make_optimizer(self) -> Optimizer:
        """Call once the weights are loaded."""

    @abstractmethod
    def gradients(self) -> AbstractContextManager[None]:
        """The gradients have memory only inside this."""

    @abstractmethod
    def zero_gradients(self) -> None: ...

    @abstractmethod
    def finish_pass(self, backward: bool) -> None: ...

    @abstractmethod
    def finish_param_sync(self) -> None:
        """Leave no update of the weights unfinished."""

    @abstractmethod
    def offsets(self) -> list[list[tuple[ParamShard, int]]]:
        """For each of `owners`, the slots in it and where."""

    def can_repeat_a_pass(self) -> bool:
        """Whether a pass can break off on one rank alone: no collective precedes `finish_pass`."""
        return False

    def side_stream_bytes(self) -> int:
        """Memory that training needs and cannot take from the lent block."""
        return 0

    def contiguous_bytes(self) -> int:
        """Memory that an update needs in one piece."""
        return 0

    def is_first_copy(self, param_shard: ParamShard) -> bool:
        """Whether no earlier rank updates the same elements."""
        tied = self.role.model.tied and param_shard.name == "output_layer.weight"
        return not (tied or (param_shard.replicated and self.role.layout.tp_rank(self.world.rank)))


class DDPStrategy(DataParallelStrategy):
    """Each DP rank has all of the weights and gradients, and a part of the optimizer's state."""

    def __init__(self, role: Role, config: Any, world: World) -> None:
        super().__init__(role, config, world)
        own = role.layout.own_stages(world.rank)
        self.stages = self.wrapped = [PackedModel(role, config, s, world.device) for s in own]
        self.param_shards = {
            p: param_shard
            for stage in self.stages
            for p, param_shard in stage.param_shards().items()
        }
        self._config, self._ungathered = config, False
        for parameter, param_shard in self.param_shards.items():
            # Megatron sets this only while it draws random weights; its gradient norm relies on it.
            parameter.tensor_model_parallel = not param_shard.replicated  # type: ignore[attr-defined]
        if not role.training:
            self.owners = [parameter.requires_grad_(False) for parameter in self.param_shards]
            return
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=role.training.megatron.overlap_grad_reduce,
            overlap_param_gather=role.training.megatron.overlap_param_gather,
        )
        self.wrapped = [DistributedDataParallel(config, settings, s) for s in self.stages]
        self._buffers = [b for s in self.wrapped for b in s.buffers + s.expert_parallel_buffers]
        self.owners = [buffer.param_data for buffer in self._buffers]
        self._free_gradients()
        no_sync = [stage.no_sync for stage in self.wrapped]
        config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]

    def make_optimizer(self) -> Optimizer:
        trained = self.role.training
        assert trained
        overlap = trained.megatron.overlap_param_gather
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
        torch.cuda.empty_cache()  # else the state may settle in, and pin, the freed gradients
        chain = get_megatron_optimizer(settings, self.wrapped, use_gloo_process_groups=False)
        for each in chain.chained_optimizers:  # NCCL takes its memory now, not at training's peak
            group = each.get_grad_stats_parallel_group()
            dist.all_reduce(torch.zeros(1, device=self.world.device), group=group)

        def norm() -> float:
            chain.prepare_grads()
            return chain.get_grad_norm()

        def apply() -> None:
            chain.step_with_ready_grads()
            self._ungathered = overlap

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
        for stage in self.wrapped:  # emptying the cache would unmap memory, which is slow
            stage.offload_grad_buffers(synchronize=False, empty_cache=False)

    def contiguous_bytes(self) -> int:
        return sum(buffer.grad_data.nbytes for buffer in self._buffers)

    def zero_gradients(self) -> None:
        for stage in self.wrapped:
            stage.zero_grad_buffer()
        for (
            parameter
        ) in self.param_shards:  # a pass that broke off may have left one that was not added
            parameter.grad = None

    def finish_pass(self, backward: bool) -> None:
        if backward:
            self._ungathered = False  # the pass has gathered each weight before its use
            finalize_model_grads(self.wrapped)

    def can_repeat_a_pass(self) -> bool:
        layout, trained = self.role.layout, self.role.training
        overlaps = trained and trained.megatron.overlap_grad_reduce
        return layout.tp * layout.pp * layout.ep * layout.expert_tp == 1 and not overlaps

    def finish_param_sync(self) -> None:
        """Finish the gather of updated weights that overlap_param_gather has put off."""
        if self._ungathered:
            for stage in self.wrapped:
                stage.start_param_sync(force_sync=True)
            self._ungathered = False

    def offsets(self) -> list[list[tuple[ParamShard, int]]]:
        return [
            [
                (self.param_shards[parameter], place[0])
                for parameter, place in b.param_index_map.items()
            ]
            for b in self._buffers
        ]
