"""The step and the validation that all losses over preference pairs share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from hybrid3d import Batch, LossInput, Prompt, Session

LossTerms = tuple[Tensor, dict[str, Tensor]]


def chosen_minus_rejected(per_response: Tensor) -> Tensor:
    """Return each pair's difference, from values that go chosen, rejected, chosen, ..."""
    chosen, rejected = per_response.view(-1, 2).unbind(1)
    return chosen - rejected


class PairTrainer(ABC):
    """Trains on rows of a chosen and a rejected answer, with the mean of a loss over the pairs."""

    def __init__(self, session: Session) -> None:
        self.session = session

    @abstractmethod
    def batch(self, rows: Sequence[Prompt]) -> Batch:
        """Return the rows as a batch with a group for each pair, and the loss's columns."""

    @abstractmethod
    def loss(self, x: LossInput) -> LossTerms:
        """Return each pair's loss, and the values to log."""

    def step(self) -> dict[str, float] | None:
        """Make one update, and return its metrics, or None if the rows have run out."""
        rows = self.session.next_rows()
        if not rows:
            return None
        self.session.forward_backward(self.batch(rows), self.loss, per="group")
        return self.session.optim_step()

    def validate(self) -> dict[str, float]:
        """Return the means of the step's metrics over the pairs of `data.val_files`."""
        totals: dict[str, float] = defaultdict(float)
        pairs = 0
        for rows in self.session.validation_rows():
            batch = self.batch(rows)
            metrics = self.session.evaluate(batch, self.loss, per="group", grad_norm=True)
            for name, value in metrics.items():
                totals[name] += value * len(rows)
            pairs += len(rows)
        return {name: total / pairs for name, total in totals.items()}
