"""The critic's values and its update."""

from collections.abc import Iterator

from torch import Tensor

from hybrid3d.batch.batch import Batch, PerToken, known
from hybrid3d.batch.ragged import Ragged
from hybrid3d.ppo.losses import value_loss
from hybrid3d.training.learner import Learner, Metrics


class Critic(Learner):
    def add_values(self, batch: Batch) -> None:
        batch.tokens.values = self.engine.forward(batch.episodes)[0]

    def update(self, batch: Batch, step: int) -> Metrics:
        def weighted() -> Iterator[Batch]:
            for indices in self.mini_batches(batch, step):
                mini = batch.select(indices)
                mini.tokens.weights = self.weights(mini)
                yield mini

        return self.train(weighted())

    def objective(
        self, outputs: Tensor, tokens: PerToken, responses: Ragged
    ) -> tuple[Tensor, dict[str, Tensor]]:
        values, clip = outputs[0], self.config.critic.cliprange_value
        terms, logged = value_loss(values, known(tokens.values), known(tokens.returns), clip)
        loss = (known(tokens.weights) * terms).sum()
        return loss, logged | {"vf_loss": loss, "vpred_mean": values}
