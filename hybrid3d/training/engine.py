"""One model on megatron-core: forward passes, backward passes and optimizer steps."""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from hybrid3d.errors import Restart
from hybrid3d.job.role import Budget, Role
from hybrid3d.models.episode import Episode
from hybrid3d.models.files import TensorFiles, model_files
from hybrid3d.models.pieces import ParamShard, Region
from hybrid3d.models.spec import routing_bias
from hybrid3d.parallel_state.world import World
from hybrid3d.runs.fallbacks import Fallbacks
from hybrid3d.training.layers.model import transformer_config
from hybrid3d.training.layers.moe import Router
from hybrid3d.training.megatron_private import process_groups
from hybrid3d.training.packing import MicroBatch, pack, padded_rows, plan_micro_batches
from hybrid3d.training.strategies.base import DataParallelStrategy
from hybrid3d.training.strategies.ddp import DDPStrategy
from hybrid3d.training.strategies.fsdp import FSDPStrategy
from hybrid3d.training.strategies.offload import Offload
from hybrid3d.training.strategies.optimizer import MOMENTS, Optimizer

log = logging.getLogger(__name__)

# From a micro-batch's outputs to its share of the loss. The shares of all micro-batches on all DP
# ranks are summed, and divided by nothing.
LossFunction = Callable[[Tensor, MicroBatch], Tensor]

STRATEGIES: dict[str, type[DataParallelStrategy]] = {"megatron": DDPStrategy, "fsdp2": FSDPStrategy}
ONE_TOKEN = Episode(0, np.zeros(1, np.int64), np.zeros(1, np.int64), np.ones(1, bool))


class MegatronEngine:
    """A frozen model. Every method is a collective, called with the same batch on all ranks.

    Outputs are [channels, trained tokens] on the CPU of every rank: log-prob and entropy for a
    language model, and one channel for a critic or reward model.
    """

    def __init__(self, role: Role, dtype: torch.dtype, world: World, fallbacks: Fallbacks) -> None:
        self.role, self.dtype, self.world, self.fallbacks = role, dtype, world, fallbacks
        self._config = transformer_config(role, dtype)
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
            router.bias = self.constants[routing_bias(router.layer_number - 1)]
        self._load_initial_weights()
        self._prepare()
        self._offload = Offload(self._strategy.owners if role.offloaded else [], world.device)
        self.warm_up()
        torch.cuda.empty_cache()  # else the next model may settle in, and pin, our freed gradients

    def forward(self, episodes: Sequence[Episode]) -> Tensor:
        with self._weights_on_device(changed=False), torch.no_grad():
            return self._run(episodes, self.role.forward_budget, None)

    def bytes_outside_the_block(self) -> int:
        return self._strategy.side_stream_bytes()

    def _load_initial_weights(self) -> None:
        self._read(model_files(self.role.folder, self.role.model, self.role.optional_tensors))

    def _prepare(self) -> None:
        """A frozen model needs nothing more."""

    def warm_up(self) -> None:
        """Have cuBLAS and NCCL make their long-lived buffers before the lent block is taken."""
        with self._weights_on_device(changed=False), torch.no_grad():
            self._smallest_pass(self.role.forward_budget, None)

    def _smallest_pass(self, budget: Budget, loss: LossFunction | None) -> None:
        """Out of memory, no fallback could help."""
        outputs = self._micro_batches([ONE_TOKEN] * self.role.layout.dp, budget, loss)
        self._finish_pass(outputs, backward=loss is not None)

    def _groups(self) -> AbstractContextManager[None]:
        return process_groups(self.role.layout, self.world)

    @contextmanager
    def _weights_on_device(self, changed: bool) -> Iterator[None]:
        with self._groups(), self._offload.on_device(changed):
            self._offload.wait()
            yield

    def _read(self, files: TensorFiles) -> None:
        for parameter, param_shard in self.param_shards.items():
            self.world.watchdog.beat()
            for region, offset in param_shard.pieces:
                if files.has(region) or region.name not in self.role.optional_tensors:
                    files.read_into(region, parameter.data.view(-1)[offset : offset + region.size])
        for name, constant in self.constants.items():
            files.read_into(Region.whole(name, constant.shape), constant)

    def _run(
        self, episodes: Sequence[Episode], budget: Budget, loss: LossFunction | None
    ) -> Tensor:
        """A pass. Out of memory, it is repeated in smaller micro-batches: now, or on a restart."""
        fallbacks, world = self.fallbacks, self.world
        while True:
            outputs, fault, scaled = None, "", budget.scaled(fallbacks.budget_scale)
            try:
                outputs = self._micro_batches(episodes, scaled, loss)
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
                return self._finish_pass(outputs, backward=loss is not None)
            log.warning(fallbacks.record("out_of_memory", fault))
            gc.collect()

    def _finish_pass(self, outputs: Tensor, backward: bool) -> Tensor:
        self._strategy.finish_pass(backward)
        if self.world.size > 1 and outputs.numel():
            dist.all_reduce(outputs)  # each token was written by one rank
        return outputs.cpu()

    def _micro_batches(
        self, episodes: Sequence[Episode], budget: Budget, loss: LossFunction | None
    ) -> Tensor:
        layout, rank, device = self.role.layout, self.world.rank, self.world.device
        if loss:
            self._strategy.zero_gradients()
        first_tokens = np.cumsum([0, *(np.count_nonzero(episode.mask) for episode in episodes)])
        all_plans = plan_micro_batches(episodes, budget, layout, self.role.share_prompts)
        plans = all_plans[layout.dp_rank(rank)]
        rows = padded_rows(episodes, plans, layout)
        batches = [
            pack(episodes, first_tokens, *each, device, self.role.replay_routing)
            for each in zip(plans, rows, strict=True)
        ]
        channels = 2 if self.role.model.head == "tokens" else 1
        outputs = torch.zeros(channels, int(first_tokens[-1]), device=device)

        def forward_step(queue: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
            batch = next(queue)
            self.world.watchdog.beat()

            def finish(output: Tensor) -> tuple[Tensor, int, None]:
                if layout.tp_rank(rank) == 0:
                    outputs.index_copy_(1, batch.tokens, output.detach())
                return loss(output, batch) if loss else output, 0, None

            return model(batch), finish

        for stage in self._stages:
            stage.train(loss is not None)
        self._config.variable_seq_lengths = len(set(rows)) > 1
        queues = [iter(batches) for _ in self._stages]
        try:
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=queues,
                model=self._strategy.wrapped,
                num_microbatches=len(batches),
                seq_length=rows[0],
                micro_batch_size=1,
                forward_only=loss is None,
            )
        finally:
            for stage in self._stages:
                stage.forget_batch()
        return outputs


class TrainableEngine(MegatronEngine):
    """A model that is trained. `backward` and `step` work inside `with engine.updating():`."""

    optimizer: Optimizer

    def _prepare(self) -> None:
        with self._groups():
            self.optimizer = self._strategy.make_optimizer()

    def warm_up(self) -> None:
        assert self.role.update_budget is not None
        with self._weights_on_device(changed=False), self._strategy.gradients():
            self._smallest_pass(self.role.update_budget, lambda output, _: output.sum())
        self.take_metrics()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Gradient buffers exist, and offloaded state is on the device, only in here."""
        gradients = self._strategy.gradients()  # first, while the lent block is in one piece
        with gradients, self._weights_on_device(changed=True), self.optimizer.on_device():
            yield
            if self._offload.host:  # what a later forward pass gathered would not be parked
                self.finish_param_sync()

    def backward(self, episodes: Sequence[Episode], loss: LossFunction) -> Tensor:
        """Replace the gradient by that of the summed loss. Returns the outputs."""
        assert self.role.update_budget is not None
        return self._run(episodes, self.role.update_budget, loss)

    def step(self, lr: float) -> float:
        """Apply the gradient if it is finite, and return its norm before clipping."""
        return self.optimizer.step(lr)

    def take_metrics(self) -> dict[str, float]:
        """How evenly the updates since the last call have used the experts, if there are any."""
        if not (moe := self.role.model.moe):
            return {}
        load = torch.zeros(self.role.model.layers, moe.experts, device=self.world.device)
        for router in self._routers:
            load[router.layer_number - 1] = router.load
            router.load.zero_()
        dist.all_reduce(load)
        load = load[moe.first_layer :]
        busiest = load.amax(dim=1) / load.mean(dim=1)
        figures = {"max": busiest.max(), "mean": busiest.mean()}
        metrics = {f"expert_load_{name}": value.item() for name, value in figures.items()}
        return metrics | {"experts_unused": (load == 0).float().mean().item()}

    def load_state(self, files: Mapping[str, TensorFiles], updates: int) -> None:
        """The inverse of `state`, from any layout: `files` has each kind of tensor."""
        self.finish_param_sync()
        with self._weights_on_device(changed=True), self.optimizer.on_device():
            self._read(files["weight"])
            for _, region, tensors in self._optimizer_pieces():
                for kind, source in files.items():
                    source.read_into(region, tensors[kind])
            self.optimizer.set_updates(updates)

    def state(self) -> Iterator[tuple[Region, dict[str, Tensor]]]:
        """This rank's pieces of the master weights and moments; each stands on one rank only."""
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
        """The flat memory of the weights, with each slot's offset in it."""
        owners = self._offload.host or self._strategy.owners
        return list(zip(owners, self._strategy.offsets(), strict=True))

    def contiguous_bytes(self) -> int:
        return self._strategy.contiguous_bytes()

    def finish_param_sync(self) -> None:
        self._strategy.finish_param_sync()
