"""One model on megatron-core: forward passes, backward passes and optimizer steps."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from hybrid3d import progress
from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.batch.ragged import Ragged
from hybrid3d.errors import Restart
from hybrid3d.job.role import Budget, Role
from hybrid3d.kernels.compilation import compiling_in_parallel
from hybrid3d.parallel_state.world import World
from hybrid3d.runs.fallbacks import Fallbacks
from hybrid3d.training.connecting import connect_groups
from hybrid3d.training.outputs import OTHER_IDS
from hybrid3d.training.packing import MicroBatch
from hybrid3d.training.passes import Pass
from hybrid3d.training.sharing import Branch, Sharing
from hybrid3d.training.warm_up import warm_up_batches
from hybrid3d.training.weights import ModelWeights, TrainedWeights

log = logging.getLogger(__name__)

PREFETCHED_BATCHES = 4  # The images of this many micro-batches are decoded at a time.

# From a micro-batch's outputs, columns, samples and any whole groups to its share of the loss. The
# shares of all micro-batches on all DP ranks are summed, and divided by nothing.
LossFunction = Callable[[Tensor, PerToken, Ragged, Ragged | None], Tensor]


class MegatronEngine(ModelWeights):
    """Runs a frozen model. Every method is a collective, called with the same batch on all ranks.

    Outputs are on the CPU, with a column for each of this rank's trained tokens. `name_outputs`
    says what their rows are.
    """

    def __init__(self, role: Role, dtype: torch.dtype, world: World, fallbacks: Fallbacks) -> None:
        super().__init__(role, dtype, world)
        self._sharing = Sharing.of(role, world.device, dtype)
        self.fallbacks = fallbacks
        self.branches: list[Branch] = []  # how the last pass packed its samples
        with progress.phase(f"compiling and warming up the {role.name}"):
            if world.device.type == "cuda":
                with compiling_in_parallel():
                    self.warm_up()
            self.warm_up()
            with self._groups():
                connect_groups(role, world)
        torch.cuda.empty_cache()  # else the next model may settle in, and pin, our freed gradients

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

    def warm_up(self) -> None:
        """Run a small pass, so that cuBLAS and NCCL allocate their buffers before vLLM starts."""
        with self._weights_on_device(changed=False), torch.no_grad():
            self._warm_up_pass(self.role.forward_budget, None)

    def _warm_up_pass(self, budget: Budget, loss: LossFunction | None) -> None:
        """Run the model on made-up batches, with no retry if it runs out of memory."""
        budget = budget.scaled(self.fallbacks.budget_scale)
        for batch, own_budget in warm_up_batches(self.role, budget, self.world):
            planned = Pass.over(batch, self.role, own_budget, self._sharing, PerToken())
            self._run_schedule(planned, loss)
            self._strategy.finish_pass(backward=loss is not None)

    def _run(
        self, batch: Batch, budget: Budget, loss: LossFunction | None, whole_groups: bool = False
    ) -> Tensor:
        """Run the model on the batch, backward too if there is a loss, and return its outputs.

        If memory runs out, the pass is retried with smaller micro-batches: at once if the
        data-parallel strategy allows it, and otherwise after the job restarts.
        """
        fallbacks = self.fallbacks
        world = self.world
        batch = batch.by_sample()
        columns = PerToken()
        if loss:
            columns = batch.tokens
        elif hasattr(batch.tokens, OTHER_IDS):
            setattr(columns, OTHER_IDS, getattr(batch.tokens, OTHER_IDS))
        while True:
            outputs = None
            fault = ""
            scaled = budget.scaled(fallbacks.budget_scale)
            planned = Pass.over(batch, self.role, scaled, self._sharing, columns, whole_groups)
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
                self.branches = planned.all_branches
                return planned.dispatch.return_outputs(outputs.cpu())
            log.warning(fallbacks.record("out_of_memory", fault))
            gc.collect()

    def _run_schedule(self, planned: Pass, loss: LossFunction | None) -> Tensor:
        """Run Megatron's pipeline schedule. The outputs are filled in on the last stage alone."""
        device = self.world.device
        if loss:
            self._strategy.zero_gradients()
        # Each micro-batch is packed while the device works on the one before it.
        packed = cache(partial(planned.micro_batch, rank=self.world.rank, device=device))
        indices = range(len(planned.plans))
        columns = planned.dispatch.columns.map(lambda column: column.to(device))
        outputs = torch.zeros(planned.output_rows, planned.dispatch.num_tokens, device=device)
        images = self._stages[0].images
        started = count()

        def forward_step(queue: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
            batch = next(queue)
            if images and model is self._strategy.wrapped[0]:
                coming = indices[next(started) :][:PREFETCHED_BATCHES]
                images.prefetch(list(map(packed, coming)))
            if hasattr(columns, OTHER_IDS):
                other_ids = getattr(columns, OTHER_IDS)[batch.own(batch.tokens)]
                batch = replace(batch, other_labels=other_ids)
            self.world.watchdog.beat()

            def finish(output: Tensor) -> tuple[Tensor, int, None]:
                outputs.index_copy_(1, batch.tokens, output.detach())
                if not loss:
                    return output, 0, None
                own_columns = columns.map(lambda column: column[batch.tokens])
                samples = Ragged(batch.lengths, total=len(batch.tokens))
                groups = None
                if batch.group_sizes is not None:
                    groups = Ragged(batch.group_sizes, total=len(batch.lengths))
                return loss(output, own_columns, samples, groups), 0, None

            return model(batch), finish

        for stage in self._stages:
            stage.train(loss is not None)
        self._config.variable_seq_lengths = len(set(planned.lengths)) > 1
        queues: list[Iterator[MicroBatch]] = [map(packed, indices) for _ in self._stages]
        try:
            with progress.phase(unit="micro-batches", total=len(indices)) as shown:
                queues[-1] = shown.counting(queues[-1])
                get_forward_backward_func()(
                    forward_step_func=forward_step,
                    data_iterator=queues,
                    model=self._strategy.wrapped,
                    num_microbatches=len(indices),
                    seq_length=planned.lengths[0] // self.role.layout.cp,
                    micro_batch_size=1,
                    forward_only=loss is None,
                )
        finally:
            for stage in self._stages:
                stage.forget_batch()
        return outputs


class TrainableEngine(MegatronEngine, TrainedWeights):
    """Runs a model that is trained. `backward` and `step` work inside `with engine.updating():`."""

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

    def backward(self, batch: Batch, loss: LossFunction, whole_groups: bool = False) -> Tensor:
        """Compute the gradient of the loss over the batch, and return the model's outputs.

        With `whole_groups`, each group lies in one micro-batch.
        """
        assert self.role.update_budget is not None
        return self._run(batch, self.role.update_budget, loss, whole_groups)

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
