"""The weights that turn a loss per token into the loss of a mini-batch."""

import torch
from torch import Tensor


def aggregation_weights(mode: str, lengths: Tensor, scale: float) -> Tensor:
    """Return the weight of a token in each response, for a `loss_agg_mode`.

    `lengths` counts the trained tokens of the whole mini-batch, so that the weighted sum of the
    losses is the same however the mini-batch is cut into ranks and micro-batches.
    """
    count = len(lengths)
    divisors: dict[str, Tensor | float] = {
        "token-mean": int(lengths.sum()),
        "token-sum": 1,
        "seq-mean-token-sum": count,
        "seq-mean-token-mean": count * lengths,
        "seq-mean-token-sum-norm": count * scale,
    }
    return torch.ones(count) / divisors[mode]
