"""Updating a model on a batch: mini-batches, loss weights, the learning rate and the logs."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from hybrid3d import progress
from hybrid3d.batch.aggregation import aggregation_weights
from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.batch.ragged import Ragged
from hybrid3d.config import Config
from hybrid3d.config.schema import Trained
from hybrid3d.errors import StepError
from hybrid3d.monitor.performance import count_flops
from hybrid3d.training.schedule import learning_rate

if TYPE_CHECKING:
    from hybrid3d.training.engine import TrainableEngine

log = logging.getLogger(__name__)

MAX_SKIPPED_UPDATES = 3
OWN_SECTIONS = "distillation/", "rollout_corr/"  # Other metrics are named under the model's role.

Metrics = dict[str, float]


class Terms(NamedTuple):
    """A training objective's per-token results: the loss, and the values to log."""

    loss: Tensor  # already weighted, so that its sum over a mini-batch is the loss
    sums: dict[str, Tensor]  # logged as their sums over a mini-batch
    means: dict[str, Tensor]  # logged as their means
    extremes: Mapping[str, Tensor] = {}  # logged as NAME_min and NAME_max


# From a model's outputs, the batch's columns and the responses' lengths to the terms. It is called
# on the device for the gradient, and once more on the CPU for the logs.
Objective = Callable[[Tensor, PerToken, Ragged], Terms]


def split_into_mini_batches(batch: Batch, settings: Trained, seed: list[int]) -> list[list[int]]:
    """Return the response indices of each mini-batch, over all PPO epochs.

    All responses to one prompt go into the same mini-batch.
    """
    members = defaultdict(list)
    for index, trajectory in enumerate(batch.trajectories):
        members[trajectory.group].append(index)
    order, size, mini_batches = np.arange(batch.num_prompts), settings.ppo_mini_batch_size, []
    for epoch in range(settings.ppo_epochs):
        if settings.shuffle:
            order = np.random.default_rng([*seed, epoch]).permutation(len(order))
        for groups in (order[start : start + size] for start in range(0, len(order), size)):
            mini_batches.append(sorted(i for group in groups.tolist() for i in members[group]))
    return [indices for indices in mini_batches if indices]


class Learner:
    """Trains the actor or the critic. `train` is a collective."""

    def __init__(
        self, engine: "TrainableEngine", settings: Trained, config: Config, total_steps: int
    ) -> None:
        self.engine, self.settings, self._data = engine, settings, config.data
        self._total_steps = total_steps
        self._planned = 1  # mini-batches in a step; SFT, which never splits its batch, has one
        self.steps_done = 0  # moves the learning rate's schedule
        self._skipped = 0  # updates in a row
        self.updates_applied = 0  # since this process started
        self.flops: Counter[str] = Counter()  # of the last step's updates, by way of counting

    @property
    def has_only_skipped(self) -> bool:
        """Whether there have been updates, and all of them were skipped."""
        return self._skipped > 0 and self.updates_applied == 0

    def mini_batches(self, batch: Batch, step: int) -> list[list[int]]:
        mini_batches = split_into_mini_batches(batch, self.settings, [self._data.seed, step])
        self._planned = len(mini_batches)
        return mini_batches

    def weights(self, batch: Batch, mode: str | None = None) -> Tensor:
        """Return each token's weight in the batch's loss, under `mode` or else `loss_agg_mode`."""
        scale = self.settings.loss_scale_factor or self._data.max_response_length
        mode = mode or self.settings.loss_agg_mode
        return batch.responses.spread(aggregation_weights(mode, batch.lengths, scale))

    def weighted(self, batch: Batch, indices: list[int]) -> Batch:
        """Return the responses at `indices` as a mini-batch, with per-token loss `weights`."""
        mini = batch.select(indices)
        mini.tokens.weights = self.weights(mini)
        return mini

    def train(
        self,
        mini_batches: Iterable[Batch],
        objective: Objective,
        before_step: Callable[[Batch, Tensor], None] | None = None,
    ) -> Metrics:
        """Make one optimizer step per mini-batch, and return the means of what they logged.

        `before_step` sees each mini-batch with the model's outputs, and may raise to stop the step.
        """
        name, logged = self.engine.role.name, defaultdict(list)
        lr = learning_rate(self.settings.optim, self.steps_done, self._total_steps)
        self.flops.clear()
        with self.engine.updating(), progress.phase(unit="mini-batches") as shown:
            for mini in shown.counting(mini_batches):
                shown.total = self._planned  # A generator splits its batch only when it is read.
                outputs = self.engine.backward(mini, lambda *inputs: objective(*inputs).loss.sum())
                if before_step:
                    before_step(mini, outputs)
                norm = self.engine.step(lr)
                self._count_update(applied=math.isfinite(norm))
                if self._skipped >= MAX_SKIPPED_UPDATES:
                    break
                for key, value in (_logged(mini, outputs, objective) | {"grad_norm": norm}).items():
                    logged[key].append(value)
                self.flops.update(count_flops(self.engine.role, mini.by_segment().trajectories))
        if self._skipped >= MAX_SKIPPED_UPDATES:
            raise StepError(
                f"the {name}'s gradient is not finite, {self._skipped} times in a row; no weight "
                "has been harmed"
            )
        self.steps_done += 1
        metrics = {key: fmean(values) for key, values in logged.items()} | {"lr": lr}
        return {
            key if key.startswith(OWN_SECTIONS) else f"{name}/{key}": value
            for key, value in (metrics | self.engine.take_metrics()).items()
        }

    def _count_update(self, applied: bool) -> None:
        if applied:
            self._skipped = 0
            self.updates_applied += 1
            return
        self._skipped += 1
        fault = f"the {self.engine.role.name}'s gradient is not finite"
        log.warning(f"{fault}, so this update is skipped")
        self.engine.fallbacks.record("skipped_update", fault)


def _logged(mini: Batch, outputs: Tensor, objective: Objective) -> Metrics:
    """Return the metrics that the objective logs for a mini-batch, reduced over all ranks."""
    columns = {}
    if count := outputs.shape[1]:
        terms = objective(outputs, mini.tokens, Ragged(mini.lengths[mini.own]))
        for kind, values in (
            ("mean", terms.means),
            ("sum", terms.sums),
            ("extremes", terms.extremes),
        ):
            for name, x in values.items():
                per_token = x if x.shape == (count,) else x.float().mean().expand(count)
                columns[f"{kind} {name}"] = per_token
    metrics = Metrics()
    for key, summary in mini.summarize(columns).items():
        kind, _, name = key.partition(" ")
        if kind == "extremes":
            metrics |= {f"{name}_min": summary.min, f"{name}_max": summary.max}
        else:
            metrics[name] = getattr(summary, kind)
    return metrics
