"""One model's weights on megatron-core: building, loading, offloading and saving them."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager

import torch
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from hybrid3d import progress
from hybrid3d.checkpoint.weights import open_weights
from hybrid3d.job.role import Role
from hybrid3d.models.lora import is_adapter
from hybrid3d.models.peft_folder import adapter_files
from hybrid3d.models.pieces import ParamShard, Region
from hybrid3d.models.spec import routing_bias
from hybrid3d.models.tensor_files import TensorFiles
from hybrid3d.parallel_state.world import World
from hybrid3d.training.layers.model import transformer_config
from hybrid3d.training.layers.moe import Router
from hybrid3d.training.megatron_private import process_groups
from hybrid3d.training.new_adapters import NewAdapters
from hybrid3d.training.strategies.base import DataParallelStrategy
from hybrid3d.training.strategies.ddp import DDPStrategy
from hybrid3d.training.strategies.fsdp import FSDPStrategy
from hybrid3d.training.strategies.offload import Offload
from hybrid3d.training.strategies.optimizer import MOMENTS, Optimizer

STRATEGIES: dict[str, type[DataParallelStrategy]] = {"megatron": DDPStrategy, "fsdp2": FSDPStrategy}


class ModelWeights:
    """Holds this rank's shards of a model. Creating it is a collective."""

    def __init__(self, role: Role, dtype: torch.dtype, world: World) -> None:
        self.role = role
        self.dtype = dtype
        self.world = world
        with progress.phase(f"loading the {role.name}"):
            self._load()

    def _load(self) -> None:
        """Build the model, and read its weights."""
        role = self.role
        world = self.world
        self._config = transformer_config(role, self.dtype)
        with self._groups():
            model_parallel_cuda_manual_seed(0)  # Megatron needs it; nothing here is random
            self._strategy = STRATEGIES[role.strategy](role, self._config, world)
        self._stages = self._strategy.stages
        self.param_shards = self._strategy.param_shards
        for tensor in self.param_shards:
            tensor.data.zero_()  # padding, and tensors that the files may lack
        self._routers = [m for s in self._stages for m in s.modules() if isinstance(m, Router)]
        shapes = role.model.constants()
        self.constants = {name: torch.zeros(shapes[name], device=world.device) for name in shapes}
        if shapes:
            for router in self._routers:
                router.expert_bias = self.constants[routing_bias(router.layer_number - 1)]
        self._load_initial_weights()
        self._loaded_adapters = self._adapters_on_host() if role.adapter_init.folder else {}
        self._prepare()
        self._offload = Offload(self._strategy.owners if role.offloaded else [], world.device)

    @contextmanager
    def _no_adapters(self) -> Iterator[None]:
        """Turn the adapters off, which is how new ones begin, as their B is zero."""
        adapters = [each for stage in self._stages for each in stage.adapters]
        try:
            for adapter in adapters:
                adapter.enabled = False
            yield
        finally:
            for adapter in adapters:
                adapter.enabled = True

    @contextmanager
    def _first_adapters(self) -> Iterator[None]:
        """Give the adapters the values that they were loaded with, inside this context."""
        self._strategy.finish_param_sync()
        trained = self._adapters_on_host()
        try:
            for parameter, values in self._loaded_adapters.items():
                parameter.data.copy_(values)
            yield
        finally:
            for parameter, values in trained.items():
                parameter.data.copy_(values)

    def _adapters_on_host(self) -> dict[Tensor, Tensor]:
        return {
            parameter: parameter.data.to("cpu", copy=True)
            for parameter, param_shard in self.param_shards.items()
            if is_adapter(param_shard.name)
        }

    def bytes_outside_the_block(self) -> int:
        return self._strategy.side_stream_bytes()

    def _load_initial_weights(self) -> None:
        role = self.role
        with closing(open_weights(role.folder, role.model, role.optional_tensors)) as files:
            self._read(files, lambda name: not is_adapter(name), role.optional_tensors)
            self._read_constants(files)
        if role.model.lora:
            folder = role.adapter_init.folder
            adapters = adapter_files(folder, role.model) if folder else NewAdapters(role)
            self._read(adapters, is_adapter, optional=role.model.shapes())

    def _prepare(self) -> None:
        """Let a subclass finish its setup once the weights are loaded. By default, do nothing."""

    def _groups(self) -> AbstractContextManager[None]:
        return process_groups(self.role.layout, self.world)

    @contextmanager
    def _weights_on_device(self, changed: bool) -> Iterator[None]:
        with self._groups(), self._offload.on_device(changed):
            self._offload.wait()
            yield

    @contextmanager
    def _weights_for_forward(self) -> Iterator[None]:
        """Let an offloaded frozen model's first stage start before all its weights have arrived."""
        role = self.role
        stage = self._stages[0]
        frozen = role.offloaded and role.strategy == "megatron" and not role.training
        if frozen and stage.pre_process:  # Later stages copy while they wait for the first.
            modules = [stage.embedding, *stage.decoder.layers]
            if stage.images:
                modules.insert(1, stage.tower)
            with self._groups(), self._offload.arriving_for(modules):
                yield
        else:
            with self._weights_on_device(changed=False):
                yield

    def _read(
        self, files: TensorFiles, wanted: Callable[[str], bool], optional: Container[str] = ()
    ) -> None:
        """Load the parameters whose names are `wanted`. The files may lack `optional` tensors."""
        with progress.phase(unit="tensors", total=len(self.param_shards)) as shown:
            for parameter, param_shard in shown.counting(self.param_shards.items()):
                self.world.watchdog.beat()
                if not wanted(param_shard.name):
                    continue
                for region, offset in param_shard.pieces:
                    if files.has(region) or region.name not in optional:
                        target = parameter.data.view(-1)[offset : offset + region.size]
                        files.read_into(region, target)

    def _read_constants(self, files: TensorFiles) -> None:
        for name, constant in self.constants.items():
            files.read_into(Region.whole(name, constant.shape), constant)


class TrainedWeights(ModelWeights):
    """Also holds the optimizer's state, and gives both to checkpoints and the sharding manager."""

    optimizer: Optimizer

    def _prepare(self) -> None:
        with self._groups():
            self.optimizer = self._strategy.make_optimizer()

    def load_state(self, files: Mapping[str, TensorFiles], updates: int) -> None:
        """Load the weights and Adam's moments from a checkpoint of any parallel layout.

        `files` has the keys weight, exp_avg and exp_avg_sq. `updates` is Adam's step count.
        """
        self.finish_param_sync()
        with (
            progress.phase(f"loading the {self.role.name}'s checkpoint"),
            self._weights_on_device(changed=True),
            self.optimizer.on_device(),
        ):
            self._read(files["weight"], self.role.trains)
            self._read_constants(files["weight"])
            for _, region, tensors in self._optimizer_pieces():
                for kind, source in files.items():
                    source.read_into(region, tensors[kind])
            self.optimizer.set_updates(updates)

    def state(self) -> Iterator[tuple[Region, dict[str, Tensor]]]:
        """Yield each tensor slice that this rank saves, with its master weights and moments.

        No element is yielded by more than one rank.
        """
        with self._weights_on_device(changed=False), self.optimizer.on_device(changed=False):
            for param_shard, region, tensors in self._optimizer_pieces():
                if self._strategy.is_first_copy(param_shard):
                    yield region, tensors
        if self.world.rank > 0:
            return
        for name, constant in self.constants.items():
            moments = dict.fromkeys(MOMENTS, torch.zeros_like(constant))
            yield Region.whole(name, constant.shape), {"weight": constant, **moments}

    def _optimizer_pieces(self) -> Iterator[tuple[ParamShard, Region, dict[str, Tensor]]]:
        for parameter, part, tensors in self.optimizer.state():
            param_shard = self.param_shards[parameter]
            for piece in param_shard.at(-part.start):
                for region, at in piece.clip(0, len(part)):
                    yield (
                        param_shard,
                        region,
                        {k: t[at : at + region.size] for k, t in tensors.items()},
                    )

    # What the sharding manager uses.

    def buffers(self) -> list[tuple[Tensor, list[tuple[ParamShard, int]]]]:
        """Return the flat buffers that hold the weights, with each parameter's offset in them."""
        owners = self._offload.host or self._strategy.owners
        return list(zip(owners, self._strategy.offsets(), strict=True))

    def contiguous_bytes(self) -> int:
        return self._strategy.contiguous_bytes()

    def finish_param_sync(self) -> None:
        self._strategy.finish_param_sync()
