"""Supervised fine-tuning: the cross-entropy of the assistant's tokens."""

from collections.abc import Sequence

from torch import Tensor

from hybrid3d import PerToken, Prompt, Sample, Session


def cross_entropy(x: PerToken) -> Tensor:
    return -x.log_probs


def samples_of(rows: Sequence[Prompt]) -> list[list[Sample]]:
    """Return a group for each row, so that its sequences compute their common start once."""
    return [[Sample.of(*sequence) for sequence in row.labelled] for row in rows]


class SftTrainer:
    """Trains the actor on the assistant's messages of the data."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def step(self) -> dict[str, float] | None:
        """Make one update, and return its metrics, or None if the rows have run out."""
        session = self.session
        rows = session.next_rows()
        if not rows:
            return None
        session.forward_backward(session.batch(samples_of(rows)), cross_entropy)
        return session.optim_step()

    def validate(self) -> dict[str, float]:
        """Return the mean loss over the assistant's tokens of `data.val_files`."""
        session = self.session
        total = 0.0
        tokens = 0
        for rows in session.validation_rows():
            batch = session.batch(samples_of(rows))
            losses = cross_entropy(session.forward(batch))
            total += batch.sum_per_response(losses).sum().item()
            tokens += int(batch.lengths.sum())
        return {"val/loss": total / tokens}
