"""Held-out prompts: generating for them, and verl's metrics of the result."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from math import isfinite
from statistics import fmean
from typing import Any

import numpy as np

from hybrid3d.batch.batch import Sample
from hybrid3d.config import Config
from hybrid3d.data.feed import PromptFeed
from hybrid3d.rollout.collector import Sampler

VALIDATION = 1  # the random stream
BOOTSTRAP_DRAWS, BOOTSTRAP_SEED = 1000, 42


def validation_samples(config: Config, feed: PromptFeed, sampler: Sampler) -> list[Sample]:
    """Every validation uses the same random numbers, so that only the model differs."""
    sampling = config.rollout.val_kwargs
    if not sampling.do_sample:
        sampling = sampling.model_copy(update={"temperature": 0.0})
    samples: list[Sample] = []
    for number, prompts in enumerate(feed.validation_batches()):
        generated = sampler.generate(prompts, sampling, [VALIDATION, number])
        generated.wait_for_scores()
        for sample in generated.samples:
            sample.group += len(samples) // sampling.n
        samples += generated.samples
    return samples


def numbers(sample: Sample) -> dict[str, float]:
    """What the scorer returned that can be averaged, with the score under `reward`."""
    renamed = sample.reward.logged | {"reward": sample.score}
    return {k: float(v) for k, v in renamed.items() if isinstance(v, int | float) and isfinite(v)}


def validation_metrics(samples: list[Sample], n: int) -> dict[str, float]:
    """Means over a prompt's samples, then over prompts; each key over the samples that have it.

    An answer that could not be checked in time is not a right one.
    """
    known = {(sample.prompt.data_source, key) for sample in samples for key in sample.reward.logged}

    def completed(sample: Sample) -> Sample:
        defaults: dict[str, Any] = {"timed_out": False}
        if sample.reward.timed_out:
            defaults |= {"acc": 0, "pred": f"no answer {id(sample)}"}  # which no other shares
        own = {k: v for k, v in defaults.items() if (sample.prompt.data_source, k) in known}
        return replace(
            sample, reward=sample.reward._replace(details={**own, **sample.reward.details})
        )

    found: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for _, members in groupby(map(completed, samples), lambda sample: sample.group):
        group = [(sample, numbers(sample)) for sample in members]
        for key in dict.fromkeys(key for _, values in group for key in values):
            having = [
                (values[key], s.reward.details.get("pred")) for s, values in group if key in values
            ]
            for name, value in _statistics(*map(list, zip(*having, strict=True)), n=n):
                found[group[0][0].prompt.data_source, key, name].append(value)

    metrics = {}
    for (source, key, name), values in found.items():
        main = "acc" if (source, "acc", f"mean@{n}") in found else "reward"
        core = key == main and name.split("/")[0] in (f"{x}@{n}" for x in ("mean", "best", "maj"))
        metrics[f"val-{'core' if core else 'aux'}/{source}/{key}/{name}"] = fmean(values)
    return metrics


def _statistics(*columns: list[Any], n: int) -> Iterator[tuple[str, float]]:
    values, answers = np.array(columns[0]), columns[1]
    yield f"mean@{n}", float(values.mean())
    if n == 1:
        return
    yield f"std@{n}", float(values.std())
    kinds = np.unique([str(answer) for answer in answers], return_inverse=True)[1]
    for k in sorted({2**power for power in range(1, n.bit_length())} | {n}):
        draws = np.random.default_rng(BOOTSTRAP_SEED).integers(
            len(values), size=(BOOTSTRAP_DRAWS, k)
        )
        picks = {"best": values[draws].max(axis=1), "worst": values[draws].min(axis=1)}
        if None not in answers:
            votes = (kinds[draws][:, :, None] == kinds[draws][:, None, :]).sum(axis=2)
            picks["maj"] = values[draws[np.arange(BOOTSTRAP_DRAWS), votes.argmax(axis=1)]]
        for name, picked in picks.items():
            yield f"{name}@{k}/mean", float(picked.mean())
            yield f"{name}@{k}/std", float(picked.std())
