"""The critic's part in a PPO step."""

from torch import Tensor

from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.batch.ragged import Ragged
from hybrid3d.ppo.losses import value_loss
from hybrid3d.training.learner import Learner, Metrics, Terms


def update_critic(learner: Learner, batch: Batch, step: int, clip: float) -> Metrics:
    """Fit the critic's values to the batch's returns, with PPO's clipped loss. A collective."""

    def objective(outputs: Tensor, tokens: PerToken, _: Ragged) -> Terms:
        terms, means = value_loss(outputs[0], tokens.values, tokens.returns, clip)
        loss = tokens.weights * terms
        return Terms(loss, {"vf_loss": loss}, means | {"vpred_mean": outputs[0]})

    mini_batches = (learner.weighted(batch, each) for each in learner.mini_batches(batch, step))
    return learner.train(mini_batches, objective)
