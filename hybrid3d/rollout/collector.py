"""From prompts to scored samples: the switch, generation on all replicas, and the rewards."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple, Protocol

import numpy as np

from hybrid3d.batch.batch import Sample
from hybrid3d.config import Config
from hybrid3d.config.schema import Sampling
from hybrid3d.data.prompts import Prompt
from hybrid3d.parallel_state.layout import GenerationLayout
from hybrid3d.parallel_state.world import World
from hybrid3d.rewards.scoring import Answer, Scorer
from hybrid3d.rollout.requests import Request, Response


class Switch(Protocol):
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def take_metrics(self) -> dict[str, float]: ...


class Rollout(Protocol):
    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]: ...
    def take_metrics(self) -> dict[str, float]: ...


class Generated(NamedTuple):
    """Samples whose scores may still be on their way."""

    samples: list[Sample]
    wait_for_scores: Callable[[], None]


class Sampler:
    """Every method is a collective, and gives all ranks the same samples."""

    def __init__(
        self,
        config: Config,
        switch: Switch,
        rollout: Rollout,
        layout: GenerationLayout,
        tokenizer: Any,
        scorer: Scorer,
        world: World,
    ) -> None:
        self.switch, self.rollout = switch, rollout
        self._config, self._layout, self._world = config, layout, world
        self._tokenizer, self._scorer = tokenizer, scorer
        self._known_ids, self._waited = len(tokenizer), 0.0

    def generate(
        self,
        prompts: list[Prompt],
        sampling: Sampling,
        stream: Sequence[int],
        greedy_too: bool = False,
    ) -> Generated:
        """`stream` and the run's seed pick each response's random numbers, whatever the layout."""
        each = [sampling.temperature] * sampling.n + [0.0] * greedy_too
        owners = [group for group in range(len(prompts)) for _ in each]
        entropy = np.random.SeedSequence([self._config.rollout.seed, *stream])
        seeds = (entropy.generate_state(len(owners), np.uint64) >> np.uint64(1)).tolist()
        most = self._config.data.max_response_length
        requests: list[Request] = []
        for prompt in prompts:
            for temperature, limit in zip(each, cycle(prompt.limits or [most])):
                options = seeds[len(requests)], temperature, sampling.top_p, sampling.top_k
                requests.append(Request(prompt.ids, min(limit, most), *options))

        # Neighbours go to one replica, so that a group shares its prompt's KV cache.
        layout, rank = self._layout, self._world.rank
        start, stop = (
            len(requests) * (layout.replica_index(rank) + end) // layout.replicas for end in (0, 1)
        )
        own, pending = {}, {}
        with self.switch:
            for place, response in self.rollout.generate(requests[start:stop]):
                if place % layout.tp == layout.tp_rank(rank):  # its other ranks have it too
                    index, text = start + place, self.decode(response.ids)
                    trained_on = sampling is self._config.rollout
                    own[index] = response if trained_on else response._replace(routing=None), text
                    if future := self._scorer.begin(prompts[owners[index]], text):
                        pending[index] = future

        finished = time.perf_counter()
        self._world.barrier()
        self._waited += time.perf_counter() - finished
        everything = {k: v for share in self._world.gather(own) for k, v in share.items()}
        samples = []
        for index, group in enumerate(owners):
            (ids, log_probs, routing, truncated), text = everything[index]
            fields = prompts[group], group, ids, log_probs, np.ones(len(ids), bool), text
            samples.append(Sample(*fields, routing=routing, truncated=truncated))
        drawn = [sample for index, sample in enumerate(samples) if index % len(each) < sampling.n]

        def wait_for_scores() -> None:
            answers = [Answer(sample.prompt, sample.text, len(sample.ids)) for sample in samples]
            with self._world.watchdog.waiting():
                scored = self._scorer.finish(answers, pending)
            for sample, reward in zip(samples, scored, strict=True):
                sample.reward = reward
            if greedy_too:
                for sample in drawn:
                    sample.baseline = samples[(sample.group + 1) * len(each) - 1].score

        return Generated(drawn, wait_for_scores)

    def take_metrics(self) -> dict[str, float]:
        """The switch's and the rollout's figures since the last call: the worst rank's."""
        own = self.switch.take_metrics() | self.rollout.take_metrics()
        own["timing_s/wait_for_slowest_replica"], self._waited = self._waited, 0.0
        everyone = self._world.gather(own)
        return {name: max(metrics[name] for metrics in everyone) for name in own}

    def decode(self, ids: np.ndarray) -> str:
        """An embedding may have more rows than the tokenizer has entries; those have no text."""
        return self._tokenizer.decode(ids[ids < self._known_ids], skip_special_tokens=True)
