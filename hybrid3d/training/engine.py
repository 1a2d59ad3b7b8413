"""One model on megatron-core: forward passes, backward passes and optimizer steps."""

import gc
import logging
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from hybrid3d import progress
from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.batch.ragged import Ragged
from hybrid3d.checkpoint.weights import open_weights
from hybrid3d.errors import Restart
from hybrid3d.job.role import Budget, Role
from hybrid3d.kernels.compilation import compiling_in_parallel
from hybrid3d.models.lora import is_adapter
from hybrid3d.models.peft_folder import adapter_files
from hybrid3d.models.pieces import ParamShard, Region
from hybrid3d.models.spec import routing_bias
from hybrid3d.models.tensor_files import TensorFiles
from hybrid3d.parallel_state.world import World
from hybrid3d.runs.fallbacks import Fallbacks
from hybrid3d.training.connecting import connect_groups
from hybrid3d.training.layers.model import transformer_config
from hybrid3d.training.layers.moe import Router
from hybrid3d.training.megatron_private import process_groups
from hybrid3d.training.new_adapters import NewAdapters
from hybrid3d.training.packing import MicroBatch
from hybrid3d.training.passes import Pass
from hybrid3d.training.strategies.base import DataParallelStrategy
from hybrid3d.training.strategies.ddp import DDPStrategy
from hybrid3d.training.strategies.fsdp import FSDPStrategy
from hybrid3d.training.strategies.offload import Offload
from hybrid3d.training.strategies.optimizer import MOMENTS, Optimizer
from hybrid3d.training.warm_up import warm_up_batch

log = logging.getLogger(__name__)

# From a micro-batch's outputs, columns and responses to its share of the loss. The shares of all
# micro-batches on all DP ranks are summed, and divided by nothing.
LossFunction = Callable[[Tensor, PerToken, Ragged], Tensor]

STRATEGIES: dict[str, type[DataParallelStrategy]] = {"megatron": DDPStrategy, "fsdp2": FSDPStrategy}


class MegatronEngine:
    """Runs a frozen model. Every method is a collective, called with the same batch on all ranks.

    Outputs are on the CPU, with a column for each of this rank's trained tokens. A language model
    gives the rows of its `LogProbHead`, and a critic or reward model gives one.
    """

    def __init__(self, role: Role, dtype: torch.dtype, world: World, fallbacks: Fallbacks) -> None:
        self.role, self.dtype, self.world, self.fallbacks = role, dtype, world, fallbacks
        with progress.phase(f"loading the {role.name}"):
            self._load()
        with progress.phase(f"compiling and warming up the {role.name}"):
            if world.device.type == "cuda":
                with compiling_in_parallel():
                    self.warm_up()
            self.warm_up()
            with self._groups():
                connect_groups(role, world)
        torch.cuda.empty_cache()  # else the next model may settle in, and pin, our freed gradients

    def _load(self) -> None:
        """Build the model, and read its weights."""
        role = self.role
        world = self.world
        self._config = transformer_config(role, self.dtype)
        with self._groups():
            model_parallel_cuda_manual_seed(0)  # Megatron needs it; nothing here is random
            self._strategy = STRATEGIES[role.strategy](role, self._config, world)
        self._stages, self.param_shards = self._strategy.stages, self._strategy.param_shards
        for tensor in self.param_shards:
            tensor.data.zero_()  # padding, and tensors that the files may lack
        self._routers = [m for s in self._stages for m in s.modules() if isinstance(m, Router)]
        shapes = role.model.constants()
        self.constants = {name: torch.zeros(shapes[name], device=world.device) for name in shapes}
        for router in self._routers if shapes else []:
            router.expert_bias = self.constants[routing_bias(router.layer_number - 1)]
        self._load_initial_weights()
        self._loaded_adapters = self._adapters_on_host() if role.adapter_init.folder else {}
        self._prepare()
        self._offload = Offload(self._strategy.owners if role.offloaded else [], world.device)

    def forward(self, batch: Batch) -> Tensor:
        with self._weights_for_forward(), torch.no_grad():
            return self._run(batch, self.role.forward_budget, None)

    def forward_as_reference(self, batch: Batch) -> Tensor:
        """Run a LoRA model as it was before any training. It chooses its own experts."""
        role = self.role
        adapters = self._first_adapters() if role.adapter_init.folder else self._no_adapters()
        try:
            self.role = replace(role, replay_routing=False)
            with self._weights_on_device(changed=False), adapters, torch.no_grad():
                return self._run(batch, role.forward_budget, None)
        finally:
            self.role = role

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

    def warm_up(self) -> None:
        """Run a small pass, so that cuBLAS and NCCL allocate their buffers before vLLM starts."""
        with self._weights_on_device(changed=False), torch.no_grad():
            self._warm_up_pass(self.role.forward_budget, None)

    def _warm_up_pass(self, budget: Budget, loss: LossFunction | None) -> None:
        """Run the model on a made-up batch, with no retry if it runs out of memory."""
        budget = budget.scaled(self.fallbacks.budget_scale)
        batch, budget = warm_up_batch(self.role, budget, self.world)
        self._run_schedule(Pass.over(batch, self.role, budget, PerToken()), loss)
        self._strategy.finish_pass(backward=loss is not None)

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
        role, stage = self.role, self._stages[0]
        frozen = role.offloaded and role.strategy == "megatron" and not role.training
        if frozen and stage.pre_process:  # Later stages copy while they wait for the first.
            modules = [stage.embedding, *stage.decoder.layers]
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

    def _run(self, batch: Batch, budget: Budget, loss: LossFunction | None) -> Tensor:
        """Run the model on the batch, backward too if there is a loss, and return its outputs.

        If memory runs out, the pass is retried with smaller micro-batches: at once if the
        data-parallel strategy allows it, and otherwise after the job restarts.
        """
        fallbacks, world, batch = self.fallbacks, self.world, batch.by_segment()
        while True:
            outputs, fault, scaled = None, "", budget.scaled(fallbacks.budget_scale)
            planned = Pass.over(batch, self.role, scaled, batch.tokens if loss else PerToken())
            try:
                outputs = self._run_schedule(planned, loss)
            except torch.OutOfMemoryError:
                fault = (
                    f"rank {world.rank} ran out of memory in phase {world.watchdog.phase}, "
                    f"on the {self.role.name}'s micro-batches of {scaled}"
                )
            if self._strategy.can_repeat_a_pass():
                fault = max(world.gather(fault))
            elif fault:
                raise Restart(fallbacks.record("out_of_memory", fault), on_all_ranks=False)
            if outputs is not None and not fault:
                self._strategy.finish_pass(backward=loss is not None)
                return planned.dispatch.return_outputs(outputs.cpu())
            log.warning(fallbacks.record("out_of_memory", fault))
            gc.collect()

    def _run_schedule(self, planned: Pass, loss: LossFunction | None) -> Tensor:
        """Run Megatron's pipeline schedule. The outputs are filled in on the last stage alone."""
        device = self.world.device
        if loss:
            self._strategy.zero_gradients()
        batches = planned.micro_batches(self.world.rank, device)
        columns = planned.dispatch.columns.map(lambda column: column.to(device))
        outputs = torch.zeros(planned.output_rows, planned.dispatch.num_tokens, device=device)

        def forward_step(queue: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
            batch = next(queue)
            if hasattr(columns, "teacher_ids"):
                batch = replace(batch, other_labels=columns.teacher_ids[batch.own(batch.tokens)])
            self.world.watchdog.beat()

            def finish(output: Tensor) -> tuple[Tensor, int, None]:
                outputs.index_copy_(1, batch.tokens, output.detach())
                if not loss:
                    return output, 0, None
                responses = Ragged(batch.lengths, total=len(batch.tokens))
                return loss(output, columns.map(lambda x: x[batch.tokens]), responses), 0, None

            return model(batch), finish

        for stage in self._stages:
            stage.train(loss is not None)
        self._config.variable_seq_lengths = len(set(planned.lengths)) > 1
        queues = [iter(batches) for _ in self._stages]
        try:
            with progress.phase(unit="micro-batches", total=len(batches)) as shown:
                queues[-1] = shown.counting(batches)
                get_forward_backward_func()(
                    forward_step_func=forward_step,
                    data_iterator=queues,
                    model=self._strategy.wrapped,
                    num_microbatches=len(batches),
                    seq_length=planned.lengths[0] // self.role.layout.cp,
                    micro_batch_size=1,
                    forward_only=loss is None,
                )
        finally:
            for stage in self._stages:
                stage.forget_batch()
        return outputs


class TrainableEngine(MegatronEngine):
    """Runs a model that is trained. `backward` and `step` work inside `with engine.updating():`."""

    optimizer: Optimizer

    def _prepare(self) -> None:
        with self._groups():
            self.optimizer = self._strategy.make_optimizer()

    def warm_up(self) -> None:
        assert self.role.update_budget is not None
        with self._weights_on_device(changed=False), self._strategy.gradients():
            self._warm_up_pass(self.role.update_budget, lambda output, *_: output.sum())
        self.take_metrics()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Keep gradient buffers and any offloaded state on the device inside this context."""
        gradients = self._strategy.gradients()  # first, while the lent block is in one piece
        with gradients, self._weights_on_device(changed=True), self.optimizer.on_device():
            yield
            if self._offload.host:  # what a later forward pass gathered would not be offloaded
                self.finish_param_sync()

    def backward(self, batch: Batch, loss: LossFunction) -> Tensor:
        """Compute the gradient of the loss over the batch, and return the model's outputs."""
        assert self.role.update_budget is not None
        return self._run(batch, self.role.update_budget, loss)

    def step(self, lr: float) -> float:
        """Apply the gradient if it is finite, and return its norm before clipping."""
        return self.optimizer.step(lr)

    def take_metrics(self) -> dict[str, float]:
        """Return expert load-balance metrics of the updates since the last call, or {} if dense."""
        if not (moe := self.role.model.moe):
            return {}
        load = torch.zeros(self.role.model.num_layers, moe.num_experts, device=self.world.device)
        for router in self._routers:
            load[router.layer_number - 1] = router.load
            router.load.zero_()
        dist.all_reduce(load)
        load = load[list(self.role.model.expert_layers)]
        busiest = load.amax(dim=1) / load.mean(dim=1)
        figures = {"max": busiest.max(), "mean": busiest.mean()}
        metrics = {f"expert_load_{name}": value.item() for name, value in figures.items()}
        return metrics | {"experts_unused": (load == 0).float().mean().item()}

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
        for name, constant in self.constants.items() if self.world.rank == 0 else []:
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
