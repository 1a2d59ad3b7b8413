"""The `fsdp2` strategy wraps the same megatron-core model in PyTorch's FSDP2."""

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
from hybrid3d.models.vision import is_tower
from hybrid3d.parallel_state.world import World
from hybrid3d.training.layers.model import PackedModel
from hybrid3d.training.strategies.base import DataParallelStrategy
from hybrid3d.training.strategies.optimizer import Optimizer, Shard


@cache
def _mesh(
    device: str, pp: int, replicas: int, shards: int, tp: int, timeout: timedelta
) -> DeviceMesh:
    names = "pp", "copies", "shards", "tp"
    mesh = init_device_mesh(device, (pp, replicas, shards, tp), mesh_dim_names=names)
    for name in "copies", "shards":  # init_device_mesh takes no timeout.
        dist.distributed_c10d._set_pg_timeout(timeout, mesh.get_group(name))
    return mesh


class FSDPStrategy(DataParallelStrategy):
    """Shards the weights, gradients and optimizer state over the DP ranks with FSDP2.

    A trained model's shards are the fp32 master weights, and are cast as they are gathered. Each
    layer is its own FSDP unit. The embedding, any vision tower, the final norm and the head form
    one more unit, which stays gathered for a whole pass.

    With hybrid sharding, FSDP is given only one replica's ranks, and the replicas' gradients are
    all-reduced here. FSDP's own hybrid sharding would all-reduce them in every micro-batch, and
    meanwhile hold a second gradient shard in memory that vLLM cannot share.
    """

    def __init__(self, role: Role, config: Any, world: World) -> None:
        super().__init__(role, config, world)
        layout, self._config = role.layout, config
        sizes = layout.pp, layout.dp // layout.shards, layout.shards, layout.tp
        self._mesh = _mesh(world.device.type, *sizes, world.timeout)
        self._reduce_dtype = torch.bfloat16 if role.fsdp.reduce_dtype[0] == "b" else torch.float32
        self._units: list[Any] = []
        self._largest_unit = 0
        self.stages = self.wrapped = []
        for index in layout.own_stages(world.rank):
            stage = PackedModel(role, config, index, world, built=self._shard)
            self._shard(stage)
            self.stages.append(stage)
            for layer, following in pairwise(stage.decoder.layers):
                layer.set_modules_to_forward_prefetch([following] * role.fsdp.forward_prefetch)
            # In a pipeline, each backward pass clears the order that FSDP would prefetch by.
            for layer, following in pairwise([*stage.decoder.layers, stage]):
                following.set_modules_to_backward_prefetch([layer])

        self._dtensors: dict[Tensor, Any] = {}  # This maps each trained shard to its parameter.
        self.param_shards = {}
        for stage in self.stages:
            for parameter, param_shard in stage.param_shards().items():
                local = parameter.to_local().detach()  # type: ignore[attr-defined]
                if parameter.requires_grad:
                    self._dtensors[local] = parameter
                self.param_shards[local] = param_shard.shard(*layout.shard(world.rank))
        # The owners include the padding that FSDP adds to the last shards of an uneven split.
        self.owners = [
            local.new_empty(0).set_(local.untyped_storage()) for local in self.param_shards
        ]

    def _shard(self, module: nn.Module) -> None:
        settings, dtype = self.role.fsdp, self._config.params_dtype
        unsharded = {name: p for name, p in module.named_parameters() if type(p) is nn.Parameter}
        self._largest_unit = max(self._largest_unit, sum(p.numel() for p in unsharded.values()))
        for name, parameter in unsharded.items():
            parameter.requires_grad_(trained := self.role.trains(name))
            parameter.data = parameter.data.float() if trained else parameter.data
        reshards = settings.reshard_after_forward and not isinstance(module, PackedModel)
        unit = fully_shard(
            module,
            mesh=self._mesh["shards"],
            reshard_after_forward=reshards,
            mp_policy=MixedPrecisionPolicy(dtype, self._reduce_dtype, cast_forward_inputs=False),
        )
        unit.set_reshard_after_backward(reshards, recurse=False)  # `finish_pass` reshards the rest.
        unit.set_gradient_divide_factor(1)  # The losses are already normalized.
        unit.set_force_sum_reduction_for_comms(True)
        self._units.append(unit)

    def make_optimizer(self) -> Optimizer:
        trained = self.role.training
        assert trained
        masters = {local: local.view(-1) for local in self._dtensors if local.numel()}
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
        """Allocate the gradients on entry, and free them on exit.

        FSDP would allocate them on its own stream, which cannot reuse the memory of vLLM's KV
        cache.
        """
        try:
            for local, parameter in self._dtensors.items():
                parameter.grad = torch.zeros_like(parameter)
                vars(local)["main_grad"] = parameter.grad.to_local()
            yield
        finally:
            for local, parameter in self._dtensors.items():
                parameter.grad = vars(local)["main_grad"] = None

    def zero_gradients(self) -> None:
        torch._foreach_zero_([_gradient(local) for local in self._dtensors])

    def finish_pass(self, backward: bool) -> None:
        for unit in self._units:
            unit.reshard()
        if backward:
            self._all_reduce_replicas()
            self._all_reduce_shared_weights()

    def _all_reduce_replicas(self) -> None:
        if (replicas := self._mesh.get_group("copies")).size() > 1:
            for gradient in (_gradient(local) for local in self._dtensors if local.numel()):
                dist.all_reduce(total := gradient.to(self._reduce_dtype), group=replicas)
                gradient.copy_(total)

    def _all_reduce_shared_weights(self) -> None:
        """All-reduce the gradients that Megatron's `finalize_model_grads` would.

        Those are the tied embeddings, and the weights that TP ranks apply to different tokens or
        heads, such as norms.
        """
        layout, tied = self.role.layout, self.role.model.tied
        tp_grads = []
        for local in self._dtensors:
            name = (param_shard := self.param_shards[local]).name
            split_heads = name.endswith(("q_layernorm.weight", "k_layernorm.weight"))
            split_tokens = self._config.sequence_parallel and not name.startswith("output_layer")
            if layout.tp > 1 and param_shard.replicated and (split_heads or split_tokens):
                tp_grads.append(_gradient(local).view(-1))
            elif layout.tp > 1 and is_tower(name):  # All computed the same, but for rounding.
                tp_grads.append(_gradient(local).view(-1).div_(layout.tp))
            if layout.pp > 1 and tied and name.startswith(("embedding", "output_layer")):
                dist.all_reduce(_gradient(local), group=parallel_state.get_embedding_group())
        if tp_grads:
            flat = torch.cat(tp_grads)
            dist.all_reduce(flat, group=parallel_state.get_tensor_model_parallel_group())
            torch._foreach_copy_(tp_grads, flat.split([len(each) for each in tp_grads]))

    def finish_param_sync(self) -> None:
        """Do nothing: an update changes only the local shards, and each pass gathers them."""

    def offsets(self) -> list[list[tuple[ParamShard, int]]]:
        return [[(param_shard, 0)] for param_shard in self.param_shards.values()]

    def side_stream_bytes(self) -> int:
        """Return the bytes for two FSDP units being all-gathered and one being reduced."""
        gathered = 2 * self._config.params_dtype.itemsize
        return self._largest_unit * gathered + self._largest_unit * 4 // self.role.layout.shards

    def is_first_copy(self, param_shard: ParamShard) -> bool:
        layout = self.role.layout
        return (
            super().is_first_copy(param_shard) and layout.dp_rank(self.world.rank) < layout.shards
        )


def _gradient(local: Tensor) -> Tensor:
    return vars(local)["main_grad"]
