"""What updating the actor and the critic have in common."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any, Protocol

from torch import Tensor

from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.batch.ragged import Ragged
from hybrid3d.checkpoint.saver import Saveable
from hybrid3d.config import Config
from hybrid3d.config.schema import Trained
from hybrid3d.errors import RunError
from hybrid3d.models.episode import Episode
from hybrid3d.models.files import TensorFiles
from hybrid3d.monitor.performance import count_flops
from hybrid3d.ppo.losses import aggregation_weights
from hybrid3d.runs.fallbacks import Fallbacks
from hybrid3d.training.packing import MicroBatch
from hybrid3d.training.schedule import learning_rate

log = logging.getLogger(__name__)

MAX_SKIPPED_UPDATES = 3

Metrics = dict[str, float]


class Frozen(Protocol):
    def forward(self, episodes: Sequence[Episode]) -> Tensor: ...


class Trainable(Frozen, Saveable, Protocol):
    world: Any
    fallbacks: Fallbacks

    def updating(self) -> AbstractContextManager[None]: ...
    def backward(
        self, episodes: Sequence[Episode], loss: Callable[[Tensor, MicroBatch], Tensor]
    ) -> Tensor: ...
    def step(self, lr: float) -> float: ...
    def take_metrics(self) -> dict[str, float]: ...
    def load_state(self, files: Mapping[str, TensorFiles], updates: int) -> None: ...


class Learner:
    def __init__(
        self, engine: Trainable, settings: Trained, config: Config, total_steps: int
    ) -> None:
        self.engine, self.settings, self.config = engine, settings, config
        self._total_steps = total_steps
        self.steps_done = 0  # moves the learning rate's schedule
        self._skipped = 0  # updates in a row
        self.flops: Counter[str] = Counter()  # of the last step's updates, by way of counting

    def objective(
        self, outputs: Tensor, tokens: PerToken, responses: Ragged
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Some responses' share of their mini-batch's loss, and values whose means are logged."""
        raise NotImplementedError

    def mini_batches(self, batch: Batch, step: int) -> list[list[int]]:
        data = self.config.data
        return list(batch.mini_batches(self.settings, data.train_batch_size, [data.seed, step]))

    def weights(self, batch: Batch, mode: str | None = None) -> Tensor:
        scale = self.settings.loss_scale_factor or self.config.data.max_response_length
        return aggregation_weights(mode or self.settings.loss_agg_mode, batch.responses, scale)

    def train(
        self, mini_batches: Iterable[Batch], before_step: Callable[[Tensor], None] | None = None
    ) -> Metrics:
        """One update per mini-batch. `before_step` sees its outputs, and may raise to stop it."""
        name, logged = self.engine.role.name, defaultdict(list)
        lr = learning_rate(self.settings.optim, self.steps_done, self._total_steps)
        self.flops.clear()
        with self.engine.updating():
            for mini in mini_batches:
                outputs = self._backward(mini)
                if before_step:
                    before_step(outputs)
                norm = self.engine.step(lr)
                self._count_skipped(not math.isfinite(norm))
                _, values = self.objective(outputs, mini.tokens, mini.responses)
                for key, value in values.items():
                    logged[key].append(value.float().mean().item())
                logged["grad_norm"].append(norm)
                self.flops.update(count_flops(self.engine.role, mini.episodes))
        self.steps_done += 1
        metrics = {key: fmean(values) for key, values in logged.items()} | {"lr": lr}
        return {f"{name}/{key}": v for key, v in (metrics | self.engine.take_metrics()).items()}

    def _count_skipped(self, skipped: bool) -> None:
        self._skipped = self._skipped + 1 if skipped else 0
        fault = f"the {self.engine.role.name}'s gradient is not finite"
        if skipped:
            log.warning(f"{fault}, so this update is skipped")
            self.engine.fallbacks.record("skipped_update", fault)
        if self._skipped == MAX_SKIPPED_UPDATES:
            raise RunError(f"{fault}, {self._skipped} times in a row; no weight has been harmed")

    def _backward(self, mini: Batch) -> Tensor:
        tokens = mini.tokens.map(lambda x: x.to(self.engine.world.device))

        def loss(outputs: Tensor, micro: MicroBatch) -> Tensor:
            responses = Ragged(micro.lengths, total=len(micro.tokens))
            return self.objective(outputs, tokens.map(lambda x: x[micro.tokens]), responses)[0]

        return self.engine.backward(mini.episodes, loss)
