"""Faults that tests put into a run."""

import torch

from tests.ranks import before


def overflowing(steps, rank):
    from hybrid3d.ppo.actor import Actor
    from hybrid3d.ppo.actor_loss import ActorLoss

    loss = ActorLoss.__call__
    begun = []
    before(Actor, "update", lambda actor, _: begun.append(actor.session.step + 1))

    def spoilt(self, x):
        terms = loss(self, x)
        factor = torch.inf if begun[-1] in steps else 1
        return terms._replace(loss=terms.loss * factor)

    ActorLoss.__call__ = spoilt
