"""Deciding which prompts to start, and when a step or a validation has enough responses."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count, cycle, groupby

import numpy as np

from hybrid3d.batch.trajectory import SamplingParams, Trajectory
from hybrid3d.config import Config
from hybrid3d.config.schema import Sampling
from hybrid3d.data.prompts import Prompt
from hybrid3d.errors import StepError
from hybrid3d.rewards.scoring import Scorer
from hybrid3d.rollout.filtering import is_informative
from hybrid3d.rollout.replicas import Replicas

TRAINING, VALIDATION = 0, 1  # the two streams of random numbers


class Collector:
    """Turns prompts into finished trajectories. Every method is a collective.

    `version` is the number of finished steps, which names the weights that sample.
    """

    def __init__(self, config: Config, replicas: Replicas, scorer: Scorer) -> None:
        self._config, self.replicas, self._scorer = config, replicas, scorer
        self._version, self.rounds = -1, 0  # of generation for training, under that version

    def collect(self, draw: Callable[[], list[Prompt]], version: int) -> list[Trajectory] | None:
        """Return a training step's trajectories, or None if the prompts run out first.

        A step has enough after one batch of prompts. Under DAPO's filter, it has enough when
        `train_batch_size` groups are informative.
        """
        filtering, wanted = self._config.algorithm.filter_groups, self._config.data.train_batch_size
        kept: list[list[Trajectory]] = []
        for rounds in count(1):
            if not (prompts := draw()):
                return None
            trajectories = self.generate(prompts, version)
            if not filtering.enable:
                return trajectories
            self._scorer.finish(trajectories)
            kept += [g for g in _groups(trajectories) if is_informative(g, filtering.metric)]
            if len(kept) >= wanted:
                break
            if rounds == filtering.max_num_gen_batches:
                raise StepError(
                    f"after algorithm.filter_groups.max_num_gen_batches={rounds} rounds, only "
                    f"{len(kept)} of {wanted} groups have differing scores: the task is too easy "
                    "or too hard"
                )
        return _renumbered(kept[:wanted])

    def generate(self, prompts: Sequence[Prompt], version: int) -> list[Trajectory]:
        """Sample `rollout.n` responses to each prompt, with new random numbers in each call."""
        self._version, self.rounds = version, self.rounds * (version == self._version) + 1
        stream = [TRAINING, version + 1, self.rounds]
        greedy_too = self._config.algorithm.adv_estimator == "remax"
        return self._sample(prompts, self._config.rollout, stream, version, greedy_too)

    def validate(self, batches: Iterable[list[Prompt]], version: int) -> list[Trajectory]:
        """Sample and score held-out prompts, with the same random numbers in every validation."""
        sampling, groups = self._config.rollout.val_kwargs, []
        if not sampling.do_sample:
            sampling = sampling.model_copy(update={"temperature": 0.0})
        for number, prompts in enumerate(batches):
            trajectories = self._sample(prompts, sampling, [VALIDATION, number], version)
            self._scorer.finish(trajectories)
            for trajectory in trajectories:
                trajectory.routing = None  # nothing trains on it
            groups += _groups(trajectories)
        return _renumbered(groups)

    def _sample(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        stream: list[int],
        version: int,
        greedy_too: bool = False,
    ) -> list[Trajectory]:
        """Sample responses, each seeded by the run's seed, `stream` and its place in the batch."""
        temperatures = [sampling.temperature] * sampling.n + [0.0] * greedy_too
        entropy = np.random.SeedSequence([self._config.rollout.seed, *stream])
        states = entropy.generate_state(len(prompts) * len(temperatures), np.uint64)
        seeds, most = iter((states >> np.uint64(1)).tolist()), self._config.data.max_response_length
        trajectories = []
        for group, prompt in enumerate(prompts):
            for temperature, limit in zip(temperatures, cycle(prompt.limits or [most])):
                options = next(seeds), temperature, sampling.top_p, sampling.top_k
                params = SamplingParams(min(limit, most), *options)
                trajectories.append(Trajectory(prompt, group, params))
        self.replicas.run(trajectories, sampling.temperature, version, self._scorer.begin)
        for *sampled, greedy in _groups(trajectories) if greedy_too else ():
            for trajectory in sampled:
                trajectory.greedy = greedy
        return [each for group in _groups(trajectories) for each in group[: sampling.n]]


def _groups(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    return [list(members) for _, members in groupby(trajectories, lambda each: each.group)]


def _renumbered(groups: list[list[Trajectory]]) -> list[Trajectory]:
    for number, group in enumerate(groups):
        for trajectory in group:
            trajectory.group = number
    return [trajectory for group in groups for trajectory in group]
