"""The critic's part in a PPO step."""

from hybrid3d import Batch, LossInput, Session, Terms
from hybrid3d.ppo.losses import value_loss


def update_critic(session: Session, batch: Batch, clip: float) -> dict[str, float]:
    """Fit the critic's values to the batch's returns, with PPO's clipped loss. A collective."""

    def clipped_value_loss(x: LossInput) -> Terms:
        terms, logged = value_loss(x.values, x.old_values, x.returns, clip)
        loss = x.weights * terms
        means = {f"critic/{name}": values for name, values in logged.items()}
        return Terms(loss, {"critic/vf_loss": loss}, means | {"critic/vpred_mean": x.values})

    return session.update_critic(batch, clipped_value_loss, old_values=batch.tokens.values)
