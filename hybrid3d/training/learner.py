"""Updates one model: its gradient, its optimizer step, its learning rate and their metrics."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING

from hybrid3d import progress
from hybrid3d.batch.batch import PerToken
from hybrid3d.config.schema import Trained
from hybrid3d.errors import StepError
from hybrid3d.training.flops import count_flops
from hybrid3d.training.objective import Metrics, Objective
from hybrid3d.training.outputs import name_outputs
from hybrid3d.training.schedule import learning_rate

if TYPE_CHECKING:
    from hybrid3d.training.engine import TrainableEngine

log = logging.getLogger(__name__)

MAX_SKIPPED_UPDATES = 3


@dataclass
class UpdateWork:
    """Counts what a model's updates have been given, and what they have computed."""

    tokens: int = 0  # of the samples, each taken alone
    shared_tokens: int = 0  # those of them that another sample's pass has served
    flops: Counter[str] = field(default_factory=Counter)


class Learner:
    """Trains a model, and names its metrics under `section`.

    `forward_backward` and `optim_step` take turns inside `updating`. All three are collectives.
    """

    def __init__(
        self, engine: "TrainableEngine", settings: Trained, total_steps: int, section: str
    ) -> None:
        self.engine = engine
        self.settings = settings
        self.section = section
        self.steps_done = 0  # moves the learning rate's schedule
        self.updates_applied = 0  # since this process started
        self.is_updating = False
        self._total_steps = total_steps
        self.has_stepped = False  # since the schedule last moved
        self._skipped = 0  # updates in a row
        self._pending: tuple[Objective, PerToken] | None = None  # what the gradient is of
        self._logged: dict[str, list[float]] = defaultdict(list)
        self._work = UpdateWork()

    @property
    def has_only_skipped(self) -> bool:
        """Whether there have been updates, and all of them were skipped."""
        return self._skipped > 0 and self.updates_applied == 0

    @property
    def lr(self) -> float:
        return learning_rate(self.settings.optim, self.steps_done, self._total_steps)

    @contextmanager
    def updating(self, updates: int | None) -> Iterator[Metrics]:
        """Keep the gradient's and the optimizer's memory on the device, for this many updates.

        On exit, the dict that it yields gets the means of the updates' metrics.
        """
        metrics = Metrics()
        failure = None
        self._logged.clear()
        with (
            self.engine.updating(),
            progress.phase(unit="mini-batches", total=updates) as self._shown,
        ):
            self.is_updating = True
            try:
                yield metrics
            except StepError as error:  # The engine must end as usual, since a save follows.
                failure = error
            finally:
                self.is_updating = False
                has_unused_gradient = self._pending is not None
                self._pending = None
        if failure:
            raise failure
        # A loop may drop a later gradient, as when it stops early at a high KL.
        if has_unused_gradient and not self._logged:
            raise ValueError("the `updating` block has trained nothing, as it has no optim_step")
        metrics.update({name: fmean(values) for name, values in self._logged.items()})
        metrics.update(self._named({"lr": self.lr} | self.engine.take_metrics()))

    def forward_backward(self, objective: Objective) -> PerToken:
        """Compute the objective's gradient, and return the model's outputs."""
        if self._pending:
            raise ValueError(
                "forward_backward needs an optim_step after it, as gradients do not add up over "
                "calls; give it the whole batch, which is cut into micro-batches"
            )
        rows = self.engine.backward(
            objective.batch, objective.of_micro_batch, objective.whole_groups
        )
        outputs = name_outputs(rows, self.engine.role, backward=True)
        self._pending = objective, outputs
        return outputs

    def optim_step(self) -> Metrics:
        """Apply the gradient if it is finite, and return the update's metrics."""
        if not self._pending:
            raise ValueError(f"the {self.engine.role.name} has no gradient: call forward_backward")
        objective, outputs = self._pending
        self._pending = None
        norm = self.engine.step(self.lr)
        self._count_update(applied=math.isfinite(norm))
        # The host computes the logs while the device is still busy with the step.
        metrics = objective.metrics(outputs) | self._named({"grad_norm": norm, "lr": self.lr})
        for name, value in metrics.items():
            self._logged[name].append(value)
        samples = objective.batch.samples
        branches = self.engine.branches
        self._work.flops.update(count_flops(self.engine.role, samples, branches))
        self._work.tokens += sum(len(each.prefix) + each.length for each in samples)
        self._work.shared_tokens += sum(each.shared for each in branches)
        self.has_stepped = True
        self._shown.done += 1
        return metrics

    def measure(self, objective: Objective) -> tuple[Metrics, float]:
        """Return the objective's metrics and its gradient's norm, and change no weight."""
        with self.updating(1):
            outputs = self.forward_backward(objective)
            norm = self.engine.optimizer.grad_norm()
            self._pending = None
        return objective.metrics(outputs), norm

    def finish_step(self) -> None:
        """Move the learning rate's schedule on, if the model has been updated in this step."""
        if self.has_stepped:
            self.steps_done += 1
        self.has_stepped = False

    def take_work(self) -> UpdateWork:
        """Return the work of the updates since the last call."""
        work = self._work
        self._work = UpdateWork()
        return work

    def _named(self, metrics: Metrics) -> Metrics:
        return {f"{self.section}/{name}": value for name, value in metrics.items()}

    def _count_update(self, applied: bool) -> None:
        if applied:
            self._skipped = 0
            self.updates_applied += 1
            return
        self._skipped += 1
        fault = f"the {self.engine.role.name}'s gradient is not finite"
        log.warning(f"{fault}, so this update is skipped")
        self.engine.fallbacks.record("skipped_update", fault)
        if self._skipped >= MAX_SKIPPED_UPDATES:
            raise StepError(f"{fault}, {self._skipped} times in a row; no weight has been harmed")
