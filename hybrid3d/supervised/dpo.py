"""Direct preference optimization (arXiv:2305.18290), and its variants IPO and SimPO."""

from collections.abc import Sequence

import torch.nn.functional as F

from hybrid3d import Batch, LossInput, Prompt, Sample
from hybrid3d.supervised.pairs import LossTerms, PairTrainer, chosen_minus_rejected


class DpoTrainer(PairTrainer):
    """Makes the actor prefer each row's chosen answer, by more than the reference does."""

    def batch(self, rows: Sequence[Prompt]) -> Batch:
        session = self.session
        pairs = [[Sample.of(*sequence) for sequence in row.labelled] for row in rows]
        batch = session.batch(pairs)
        if session.config.dpo.loss_type != "simpo":
            batch.tokens.ref_log_probs = session.reference_log_probs(batch)
        return batch

    def loss(self, x: LossInput) -> LossTerms:
        """Return each pair's loss. `margin` is by how much the chosen answer's reward is higher."""
        config = self.session.config.dpo
        beta = config.beta
        if config.loss_type == "simpo":  # arXiv:2405.14734
            margin = beta * chosen_minus_rejected(x.responses.mean(x.log_probs))
            loss = -F.logsigmoid(margin - config.simpo_gamma)
        else:
            log_ratios = x.log_probs - x.ref_log_probs
            margin = beta * chosen_minus_rejected(x.responses.sum(log_ratios))
            if config.loss_type == "ipo":  # arXiv:2310.12036, with means over tokens as in TRL
                gap = chosen_minus_rejected(x.responses.mean(log_ratios))
                loss = (gap - 1 / (2 * beta)) ** 2
            else:
                loss = -F.logsigmoid(margin)
        log_probs = x.responses.sum(x.log_probs)
        return loss, {
            "accuracy": margin > 0,
            "margin": margin,
            "chosen_log_prob": log_probs[0::2],
            "rejected_log_prob": log_probs[1::2],
        }
