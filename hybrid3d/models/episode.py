"""Defines `Episode`, the token ids of one prompt and response that a model is run on."""

from typing import NamedTuple

import numpy as np


class Episode(NamedTuple):
    """Holds a prompt and a response, with a `mask` of the response tokens that need outputs.

    Those outputs, episode after episode, are a batch's *trained tokens*. Neighbours with the same
    `group` have the same prompt.
    """

    group: int
    prompt: np.ndarray
    response: np.ndarray
    mask: np.ndarray
    # [tokens fed, expert layers, experts per token]: what generation chose; -1 where not known
    routing: np.ndarray | None = None
