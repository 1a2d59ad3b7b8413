"""What a model is run on."""

from typing import NamedTuple

import numpy as np


class Episode(NamedTuple):
    """A prompt and a response. The model gives outputs for the response tokens where `mask` holds.

    Those outputs, episode after episode, are a batch's *trained tokens*. Neighbours with the same
    `group` have the same prompt.
    """

    group: int
    prompt: np.ndarray
    response: np.ndarray
    mask: np.ndarray
    # [tokens fed, expert layers, experts per token]: what generation chose; -1 where not known
    routing: np.ndarray | None = None
