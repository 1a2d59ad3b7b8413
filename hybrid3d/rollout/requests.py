"""What goes into generation, and what comes out."""

from typing import NamedTuple

import numpy as np


class Request(NamedTuple):
    prompt: np.ndarray
    max_tokens: int
    seed: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = -1


class Response(NamedTuple):
    ids: np.ndarray  # ends with the stop token, if one was sampled
    log_probs: np.ndarray  # at the batch's temperature, over the whole vocabulary
    routing: np.ndarray | None = None  # as an Episode has it
    truncated: bool = False
