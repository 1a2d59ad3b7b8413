"""One model on megatron-core: forward passes, backward passes and optimizer steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from hybrid3d.config.schema import Trained
from hybrid3d.models.episode import Episode
from hybrid3d.models.files import TensorFiles, model_files
from hybrid3d.models.pieces import Region, Slot
from hybrid3d.models.role import Budget, Role
from hybrid3d.parallel_state.world import World
from hybrid3d.training.experts import Router
from hybrid3d.training.megatron_private import process_groups
from hybrid3d.training.model import PackedModel, transformer_config
from hybrid3d.training.offload import Offload
from hybrid3d.training.optimizer import Optimizer
from hybrid3d.training.packing import MicroBatch, pack, padded_rows, plan_micro_batches

# From a micro-batch's outputs to its share of the loss. The shares of all micro-batches on all DP
# ranks are summed, and divided by nothing.
LossFunction = Callable[[Tensor, MicroBatch], Tensor]

ONE_TOKEN = Episode(0, np.zeros(1, np.int64), np.zeros(1, np.int64), np.ones(1, bool))


class MegatronEngine:
    """A frozen model. Every method is a collective, called with the same batch on all ranks.

    Outputs are [channels, trained tokens] on the CPU of every rank: log-prob and entropy for a
    language model, and one channel for a critic or reward model.
    """

    def __init__(self, role: Role, dtype: torch.dtype, world: World) -> None:
        self.role, self.world = role, world
        self._config = transformer_config(role, dtype)
        with self._groups():
            model_parallel_cuda_manual_seed(0)  # Megatron needs it; nothing here is random
            stages = role.layout.own_stages(world.rank)
            self._stages = [PackedModel(role, self._config, s, world.device) for s in stages]
        self.slots = {p: slot for stage in self._stages for p, slot in stage.slots.items()}
        self._wrapped: list[Any] = self._stages
        self._load_initial_weights()
        owners = self._prepare(dtype)
        parked = role.parallel.param_offload and role.name != "actor"  # vLLM needs the actor's
        self._offload = Offload(owners if parked else [], world.device)
        self.warm_up()
        torch.cuda.empty_cache()  # else the next model may settle in, and pin, our freed gradients

    def forward(self, episodes: Sequence[Episode]) -> Tensor:
        with self._weights_on_device(changed=False), torch.no_grad():
            return self._run(episodes, self.role.forward_budget, None)

    def _load_initial_weights(self) -> None:
        self._read(model_files(self.role.folder, self.role.model, self.role.optional_tensors))

    def _prepare(self, dtype: torch.dtype) -> list[Tensor]:
        """Finish setting up; returns the tensors that own the weights' memory."""
        return [parameter.requires_grad_(False) for parameter in self.slots]

    def warm_up(self) -> None:
        """Have cuBLAS and NCCL make their long-lived buffers before the lent block is taken."""
        self.forward([ONE_TOKEN] * self.role.layout.dp)

    def _groups(self) -> AbstractContextManager[None]:
        return process_groups(self.role.layout, self.world)

    @contextmanager
    def _weights_on_device(self, changed: bool) -> Iterator[None]:
        with self._groups(), self._offload.on_device(changed):
            self._offload.wait()
            yield

    def _read(self, files: TensorFiles) -> None:
        for parameter, slot in self.slots.items():
            for region, offset in slot.pieces:
                if files.has(region) or region.name not in self.role.optional_tensors:
                    files.read_into(region, parameter.data.view(-1)[offset : offset + region.size])

    def _run(
        self, episodes: Sequence[Episode], budget: Budget, loss: LossFunction | None
    ) -> Tensor:
        layout, rank, device = self.role.layout, self.world.rank, self.world.device
        first_tokens = np.cumsum([0, *(np.count_nonzero(episode.mask) for episode in episodes)])
        all_plans = plan_micro_batches(episodes, budget, layout, self.role.share_prompts)
        plans = all_plans[layout.dp_rank(rank)]
        rows = padded_rows(episodes, plans, layout)
        batches = [
            pack(episodes, first_tokens, *each, device) for each in zip(plans, rows, strict=True)
        ]
        channels = 2 if self.role.model.head == "tokens" else 1
        outputs = torch.zeros(channels, int(first_tokens[-1]), device=device)

        def forward_step(queue: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
            batch = next(queue)

            def finish(output: Tensor) -> tuple[Tensor, int, None]:
                if layout.tp_rank(rank) == 0:
                    outputs.index_copy_(1, batch.tokens, output.detach())
                return loss(output, batch) if loss else output, 0, None

            return model(batch), finish

        for stage in self._stages:
            stage.train(loss is not None)
        self._config.variable_seq_lengths = len(set(rows)) > 1
        queues = [iter(batches) for _ in self._stages]
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=queues,
            model=self._wrapped,
            num_microbatches=len(batches),
            seq_length=rows[0],
            micro_batch_size=1,
            forward_only=loss is None,
        )
        for stage in self._stages:
            stage.forget_batch()
        if self.world.size > 1 and outputs.numel():
            dist.all_reduce(outputs)  # each token was written by one rank
        return outputs.cpu()


class TrainableEngine(MegatronEngine):
    """A model that is trained. `backward` and `step` work inside `with engine.updating():`."""

    optimizer: Optimizer

    def _prepare(self, dtype: torch.dtype) -> list[Tensor]:
        assert self.role.training is not None
        self._settings: Trained = self.role.training
        self._ungathered = False
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=self._settings.megatron.overlap_grad_reduce,
            overlap_param_gather=self._settings.megatron.overlap_param_gather,
        )
        config = self._config
        with self._groups():
            self._wrapped = [DistributedDataParallel(config, settings, s) for s in self._stages]
            self._buffers = [
                b for s in self._wrapped for b in s.buffers + s.expert_parallel_buffers
            ]
            self._free_gradients()
            self._make_optimizer(dtype)
        no_sync = [stage.no_sync for stage in self._wrapped]
        config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        config.finalize_model_grads_func = lambda model, _, **rest: finalize_model_grads(
            model, num_tokens=None, **rest
        )
        return self.parameter_buffers()

    def _make_optimizer(self, dtype: torch.dtype) -> None:
        self.optimizer = Optimizer(self._wrapped, self._settings, dtype, self.world.device)

    def warm_up(self) -> None:
        with self._weights_on_device(changed=False), self._gradients():
            self.backward([ONE_TOKEN] * self.role.layout.dp, lambda output, _: output.sum())
        self.take_metrics()

    @contextmanager
    def _gradients(self) -> Iterator[None]:
        try:
            for stage in self._wrapped:
                stage.restore_grad_buffers(synchronize=False)
            yield
        finally:
            self._free_gradients()

    def _free_gradients(self) -> None:
        for stage in self._wrapped:  # emptying the cache would unmap memory, which is slow
            stage.offload_grad_buffers(synchronize=False, empty_cache=False)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Gradient buffers exist, and offloaded state is on the device, only in here."""
        with self._weights_on_device(changed=True), self._gradients(), self.optimizer.on_device():
            yield
            if self._offload.host:  # what a later forward pass gathered would not be parked
                self.settle()

    def backward(self, episodes: Sequence[Episode], loss: LossFunction) -> Tensor:
        """Replace the gradient by that of the summed loss. Returns the outputs."""
        for stage in self._wrapped:
            stage.zero_grad_buffer()
        self._ungathered = False  # the forward pass gathers
        assert self.role.update_budget is not None
        return self._run(episodes, self.role.update_budget, loss)

    def step(self, lr: float) -> float:
        """Apply the gradient if it is finite, and return its norm before clipping."""
        self._ungathered = self._settings.megatron.overlap_param_gather
        return self.optimizer.step(lr)

    def take_metrics(self) -> dict[str, float]:
        """How evenly the updates since the last call have used the experts, if there are any."""
        if not (mixture := self.role.model.mixture):
            return {}
        load = torch.zeros(self.role.model.layers, mixture.experts, device=self.world.device)
        for router in (m for s in self._stages for m in s.modules() if isinstance(m, Router)):
            load[router.layer_number - 1] = router.load
            router.load.zero_()
        dist.all_reduce(load)
        busiest = load.amax(dim=1) / load.mean(dim=1)
        figures = {"max": busiest.max(), "mean": busiest.mean()}
        metrics = {f"expert_load_{name}": value.item() for name, value in figures.items()}
        return metrics | {"experts_unused": (load == 0).float().mean().item()}

    def load_weights(self, files: TensorFiles) -> None:
        """Replace the weights, and keep Adam's moments."""
        with self._weights_on_device(changed=True), self.optimizer.on_device():
            self._read(files)
            self.optimizer.adopt_weights()

    def state(self) -> Iterator[tuple[Region, dict[str, Tensor]]]:
        """This rank's pieces of the fp32 weights and moments; each stands on one rank only."""
        first_tp_rank = self.role.layout.tp_rank(self.world.rank) == 0
        with self._weights_on_device(changed=False), self.optimizer.on_device(changed=False):
            for parameter, part, tensors in self.optimizer.state():
                slot = self.slots[parameter]
                if getattr(parameter, "shared", False) or (slot.replicated and not first_tp_rank):
                    continue
                for piece in slot.at(-part.start):
                    for region, at in piece.clip(0, len(part)):
                        yield region, {k: t[at : at + region.size] for k, t in tensors.items()}

    # What the sharding manager uses.

    def parameter_buffers(self) -> list[Tensor]:
        return [buffer.param_data for buffer in self._buffers]

    def slots_by_buffer(self) -> list[list[tuple[Slot, int]]]:
        """Each buffer's parameters, with their offsets in it."""
        return [
            [
                (self.slots[parameter], place[0])
                for parameter, place in buffer.param_index_map.items()
            ]
            for buffer in self._buffers
        ]

    def settle(self) -> None:
        """Finish the gather of updated weights that overlap_param_gather has put off."""
        if self._ungathered:
            for stage in self._wrapped:
                stage.start_param_sync(force_sync=True)
            self._ungathered = False
