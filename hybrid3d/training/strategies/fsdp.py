"""The second strategy: PyTorch's FSDP2 on the same megatron-core model."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from hybrid3d.job.role import Role
from hybrid3d.models.pieces import ParamShard
from hybrid3d.parallel_state.world import World
from hybrid3d.training.layers.model import PackedModel
from hybrid3d.training.strategies.ddp import DataParallelStrategy
from hybrid3d.training.strategies.optimizer import Optimizer, Shard


@cache
def _mesh(
    device: str, pp: int, copies: int, shards: int, tp: int, timeout: timedelta
) -> DeviceMesh:
    names = "pp", "copies", "shards", "tp"
    mesh = init_device_mesh(device, (pp, copies, shards, tp), mesh_dim_names=names)
    for name in "copies", "shards":  # a mesh has no argument for it
        dist.distributed_c10d._set_pg_timeout(timeout, mesh.get_group(name))
    return mesh


class FSDPStrategy(DataParallelStrategy):
    """Each DP rank has a part of the weights, the gradients and the optimizer's state.

    A trained model's shards are the fp32 master weights, and are cast as they are gathered. Each
    layer is gathered by itself; the embedding, last norm and head together, for a whole pass.

    FSDP knows of one copy alone. Its own hybrid sharding would sum the copies' gradients in every
    micro-batch, and hold a second gradient shard outside the lent block meanwhile.
    """

    def __init__(self, role: Role, config: Any, world: World) -> None:
        super().__init__(role, config, world)
        layout, self._config = role.layout, config
        sizes = layout.pp, layout.dp // layout.shards, layout.shards, layout.tp
        self._mesh = _mesh(world.device.type, *sizes, world.timeout)
        self._summed_as = torch.bfloat16 if role.fsdp.reduce_dtype[0] == "b" else torch.float32
        self._units: list[Any] = []
        self._largest_unit = 0
        self.stages = self.wrapped = []
        for index in layout.own_stages(world.rank):
            stage = PackedModel(role, config, index, world.device, built=self._shard)
            self._shard(stage)
            self.stages.append(stage)
            for layer, following in pairwise(stage.decoder.layers):
                layer.set_modules_to_forward_prefetch([following] * role.fsdp.forward_prefetch)
            # FSDP's own record of the order is cleared by each backward pass of a pipeline.
            for layer, following in pairwise([*stage.decoder.layers, stage]):
                following.set_modules_to_backward_prefetch([layer])

        self._whole: dict[Tensor, Any] = {}  # each local tensor's distributed parameter
        self.param_shards = {}
        for parameter, param_shard in (
            pair for stage in self.stages for pair in stage.param_shards().items()
        ):
            local = parameter.to_local().detach()  # type: ignore[attr-defined]
            self._whole[local], self.param_shards[local] = (
                parameter,
                param_shard.shard(*layout.shard(world.rank)),
            )
        # With FSDP's padding, which a shard at the end of an uneven split has.
        self.owners = [
            local.new_empty(0).set_(local.untyped_storage()) for local in self.param_shards
        ]

    def _shard(self, module: nn.Module) -> None:
        settings, dtype = self.role.fsdp, self._config.params_dtype
        own = [p for p in module.parameters() if type(p) is nn.Parameter]  # not yet sharded
        self._largest_unit = max(self._largest_unit, sum(p.numel() for p in own))
        for parameter in own:
            parameter.requires_grad_(bool(self.role.training))
            parameter.data = parameter.data.float() if self.role.training else parameter.data
        reshards = settings.reshard_after_forward and not isinstance(module, PackedModel)
        unit = fully_shard(
            module,
            mesh=self._mesh["shards"],
            reshard_after_forward=reshards,
            mp_policy=MixedPrecisionPolicy(dtype, self._summed_as, cast_forward_inputs=False),
        )
        unit.set_reshard_after_backward(reshards, recurse=False)  # else `finish_pass` does it
        unit.set_gradient_divide_factor(1)  # losses come already divided
        unit.set_force_sum_reduction_for_comms(True)
        self._units.append(unit)

    def make_optimizer(self) -> Optimizer:
        trained = self.role.training
        assert trained
        masters = {local: local.view(-1) for local in self.param_shards if local.numel()}
        groups = [
            {
                "params": [m for p, m in masters.items() if (p.dim() > 1) == decays],
                "wd_mult": decays,
            }
            for decays in (True, False)
        ]
        adam = torch.optim.AdamW(groups, betas=trained.optim.betas, eps=trained.optim.eps)

        def norm() -> float:
            for local, master in masters.items():
                master.grad = _gradient(local).view(-1)
            counted = [_gradient(p) for p in masters if self.is_first_copy(self.param_shards[p])]
            squares = torch.nn.utils.get_total_norm(counted).square().to(self.world.device)
            dist.all_reduce(squares)
            return squares.sqrt().item()

        shards = [Shard(p, range(p.numel()), master, adam) for p, master in masters.items()]
        offload = self.role.optimizer_offloaded
        return Optimizer(
            shards, trained.optim, offload, self.world.device, norm, lambda: adam.step()
        )

    @contextmanager
    def gradients(self) -> Iterator[None]:
        """Left to FSDP, they would be made on its own stream, which cannot use the lent block."""
        try:
            for local, parameter in self._whole.items():
                parameter.grad = torch.zeros_like(parameter)
                vars(local)["main_grad"] = parameter.grad.to_local()
            yield
        finally:
            for local, parameter in self._whole.items():
                parameter.grad = vars(local)["main_grad"] = None

    def zero_gradients(self) -> None:
        torch._foreach_zero_([_gradient(local) for local in self.param_shards])

    def finish_pass(self, backward: bool) -> None:
        for unit in self._units:
            unit.reshard()
        if backward:
            self._sum_copies()
            self._sum_shared_gradients()

    def _sum_copies(self) -> None:
        if (copies := self._mesh.get_group("copies")).size() > 1:
            for gradient in (_gradient(local) for local in self.param_shards if local.numel()):
                dist.all_reduce(total := gradient.to(self._summed_as), group=copies)
                gradient.copy_(total)

    def _sum_shared_gradients(self) -> None:
        """As Megatron does: of what TP ranks apply to different rows or heads; of tied weights."""
        layout, tied = self.role.layout, self.role.model.tied
        by_tp = []
        for local, param_shard in self.param_shards.items():
            by_heads = param_shard.name.endswith(("q_layernorm.weight", "k_layernorm.weight"))
            by_rows = self._config.sequence_parallel and not param_shard.name.startswith(
                "output_layer"
            )
            if layout.tp > 1 and param_shard.replicated and (by_heads or by_rows):
                by_tp.append(_gradient(local).view(-1))
            if (
                layout.pp > 1
                and tied
                and param_shard.name.startswith(("embedding", "output_layer"))
            ):
                dist.all_reduce(_gradient(local), group=parallel_state.get_embedding_group())
        if by_tp:
            flat = torch.cat(by_tp)
            dist.all_reduce(flat, group=parallel_state.get_tensor_model_parallel_group())
            torch._foreach_copy_(by_tp, flat.split([len(each) for each in by_tp]))

    def finish_param_sync(self) -> None:
        """An update changes the shards alone."""

    def offsets(self) -> list[list[tuple[ParamShard, int]]]:
        return [[(param_shard, 0)] for param_shard in self.param_shards.values()]

    def side_stream_bytes(self) -> int:
        """Two units being gathered, and one being reduced."""
        gathered = 2 * self._config.params_dtype.itemsize
        return self._largest_unit * gathered + self._largest_unit * 4 // self.role.layout.shards

    def is_first_copy(self, param_shard: ParamShard) -> bool:
        layout = self.role.layout
        return (
            super().is_first_copy(param_shard) and layout.dp_rank(self.world.rank) < layout.shards
        )


def _gradient(local: Tensor) -> Tensor:
    return vars(local)["main_grad"]
