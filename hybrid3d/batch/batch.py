"""A step's samples, and what is known about each of their trained tokens."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from hybrid3d.batch.ragged import Ragged
from hybrid3d.config.algorithms import GROUP_ESTIMATORS
from hybrid3d.config.schema import Config, Trained
from hybrid3d.data.prompts import Prompt
from hybrid3d.models.episode import Episode
from hybrid3d.rewards.scoring import Reward

UNSCORED = Reward(math.nan)


@dataclass
class Sample:
    prompt: Prompt
    group: int  # shared by the responses to one drawn prompt; counts from 0 in a step
    ids: np.ndarray
    log_probs: np.ndarray  # vLLM's
    mask: np.ndarray  # which of the response's tokens are trained on
    text: str = ""
    reward: Reward = UNSCORED
    baseline: float = 0.0  # the greedy response's score, for remax
    routing: np.ndarray | None = None
    truncated: bool = False

    @property
    def score(self) -> float:
        return self.reward.score

    @property
    def trainable(self) -> bool:
        return math.isfinite(self.score + self.baseline) and bool(self.mask.any())


@dataclass
class PerToken:
    """Flat tensors over the trained tokens, filled in as the step goes on."""

    rollout_log_probs: Tensor
    old_log_probs: Tensor | None = None
    entropy: Tensor | None = None
    ref_log_probs: Tensor | None = None
    values: Tensor | None = None
    rewards: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None
    weights: Tensor | None = None  # within a mini-batch: see `aggregation_weights`
    policy_weights: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "PerToken":
        return PerToken(**{k: function(v) for k, v in vars(self).items() if v is not None})


@dataclass
class Batch:
    """The same on every rank, on the CPU."""

    samples: list[Sample]
    tokens: PerToken

    @classmethod
    def of(cls, samples: list[Sample]) -> "Batch":
        log_probs = np.concatenate([sample.log_probs[sample.mask] for sample in samples])
        return cls(samples, PerToken(torch.from_numpy(log_probs)))

    @cached_property
    def episodes(self) -> list[Episode]:
        return [Episode(s.group, s.prompt.ids, s.ids, s.mask, s.routing) for s in self.samples]

    @cached_property
    def responses(self) -> Ragged:
        lengths = [np.count_nonzero(sample.mask) for sample in self.samples]
        return Ragged(torch.tensor(lengths, dtype=torch.int64))

    @cached_property
    def groups(self) -> Ragged:
        sizes = [len(list(members)) for _, members in groupby(s.group for s in self.samples)]
        return Ragged(torch.tensor(sizes, dtype=torch.int64))

    def tokens_of(self, indices: Sequence[int]) -> Tensor:
        return self.responses.items_of(torch.tensor(indices, dtype=torch.int64))

    def select(self, indices: Sequence[int]) -> "Batch":
        tokens = self.tokens_of(indices)
        return Batch([self.samples[i] for i in indices], self.tokens.map(lambda x: x[tokens]))

    def mini_batches(
        self, config: Trained, prompts: int, seed: Sequence[int]
    ) -> Iterator[list[int]]:
        """The samples of each update, over all epochs. Groups stay whole."""
        order = np.arange(prompts)
        for epoch in range(config.ppo_epochs):
            if config.shuffle:
                order = np.random.default_rng([*seed, epoch]).permutation(prompts)
            for start in range(0, prompts, config.ppo_mini_batch_size):
                groups = set(order[start : start + config.ppo_mini_batch_size].tolist())
                if chosen := [i for i, sample in enumerate(self.samples) if sample.group in groups]:
                    yield chosen


def worth_training(samples: Sequence[Sample], config: Config) -> list[int]:
    """One that is left alone in its group has no baseline: its score would be its advantage."""
    left = Counter(sample.group for sample in samples if sample.trainable)
    compared = config.rollout.n > 1 and config.algorithm.adv_estimator in GROUP_ESTIMATORS
    least = 2 if compared else 1
    return [i for i, s in enumerate(samples) if s.trainable and left[s.group] >= least]


def known(tensor: Tensor | None) -> Tensor:
    """A field that an earlier phase of the step has filled in."""
    assert tensor is not None
    return tensor
