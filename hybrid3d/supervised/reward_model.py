"""Trains a reward model on preference pairs, with the Bradley-Terry loss."""

from collections.abc import Sequence

import torch.nn.functional as F

from hybrid3d import Batch, LossInput, Prompt, Sample
from hybrid3d.supervised.pairs import LossTerms, PairTrainer, chosen_minus_rejected


class RewardModelTrainer(PairTrainer):
    """Makes the model score each row's chosen conversation above its rejected one."""

    def batch(self, rows: Sequence[Prompt]) -> Batch:
        pairs = [[Sample.at_end(sequence.ids) for sequence in row.labelled] for row in rows]
        return self.session.batch(pairs)

    def loss(self, x: LossInput) -> LossTerms:
        margin = chosen_minus_rejected(x.values)
        return -F.logsigmoid(margin), {"accuracy": margin > 0, "margin": margin}
