"""GRPO with a loss of your own, in one process or under torchrun. docs/api.md explains it."""

import sys

import torch

import hybrid3d


def clipped_loss(x):
    ratio = (x.log_probs - x.old_log_probs).exp()
    return -torch.minimum(ratio * x.advantages, ratio.clamp(0.8, 1.28) * x.advantages)


with hybrid3d.Session(*sys.argv[1:]) as session:
    while session.step < session.total_steps:
        batch = session.generate()
        scores, groups = session.score(batch), batch.groups
        centred = scores - groups.spread(groups.mean(scores))
        spread = groups.spread(groups.mean(centred**2)).sqrt()
        advantages = batch.responses.spread(centred / (spread + 1e-6)).float()
        old_log_probs = session.log_probs(batch)
        session.update(batch, clipped_loss, advantages=advantages, old_log_probs=old_log_probs)
        if session.rank == 0:
            print(f"step {session.step}: reward {scores.mean():.3f}", flush=True)
    checkpoint = session.save()
    session.export(checkpoint.parent / f"model_{session.step}")
