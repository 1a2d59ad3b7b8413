"""One step of supervised fine-tuning, which every rank runs."""

import numpy as np
from torch import Tensor

from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.batch.ragged import Ragged
from hybrid3d.batch.trajectory import Tokens, Trajectory
from hybrid3d.data.prompts import Prompt
from hybrid3d.monitor.report import Report
from hybrid3d.parallel_state.world import World
from hybrid3d.session import Session
from hybrid3d.training.learner import Metrics, Terms


def batch_of(rows: list[Prompt], world: World) -> Batch:
    """Return the rows' sequences as responses, which begin at their first trained token."""
    trajectories: list[Trajectory] = []
    for group, row in enumerate(rows):
        for ids, mask in row.labelled:
            first, zeros = int(mask.argmax()), np.zeros(len(ids), np.int32)
            prompt = row._replace(ids=ids[:first], messages=[], labelled=())
            each = Trajectory(prompt, group, owner=len(trajectories) % world.size)
            each.extend(Tokens(*(x[first:] for x in (ids, mask, zeros.astype(np.float32), zeros))))
            if each.owner != world.rank:
                each.drop_tokens()
            trajectories.append(each)
    return Batch(trajectories, world)


def cross_entropy(outputs: Tensor, tokens: PerToken, _: Ragged) -> Terms:
    loss = -tokens.weights * outputs[0]
    return Terms(loss, {"loss": loss}, {})


class SftTrainer:
    """Trains the actor on the assistant's messages of the data, through a `Session`."""

    def __init__(self, session: Session) -> None:
        self.session, self.config = session, session.config

    def step(self) -> tuple[Batch, Metrics] | None:
        """Make one update. Returns its batch and metrics, or None if the rows ran out."""
        session, learner = self.session, self.session.learners["actor"]
        with session.timer("data"):
            batch = batch_of(session.feed.draw(), session.world)
        if not len(batch):
            return None
        with session.timer("update_actor"):
            batch.tokens.weights = learner.weights(batch)
            metrics = learner.train([batch], cross_entropy)
        session.finish_step()
        return batch, {name.replace("actor/", "train/"): value for name, value in metrics.items()}

    def validate(self, report: Report) -> Metrics:
        """Return the mean loss over the assistant's tokens of `data.val_files`."""
        session, total, tokens = self.session, 0.0, 0
        for rows in session.feed.validation_batches():
            with session.world.watchdog.watching("testing"):
                batch = batch_of(rows, session.world)
                log_probs = session.learners["actor"].engine.forward(batch)[0]
                total -= batch.sum_per_response(log_probs).sum().item()
            tokens += int(batch.lengths.sum())
        return {"val/loss": total / tokens}

    def performance(self, batch: Batch) -> Metrics:
        """End the step's timing, and return its figures of speed and memory."""
        metrics = self.session.performance(batch)
        return metrics | ({"train/mfu": mfu} if (mfu := metrics.get("perf/mfu/actor")) else {})
