"""Restore the partial rollouts that were not yet trained on when a checkpoint was saved."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybrid3d.batch.trajectory import Status, Trajectory
from hybrid3d.checkpoint import rollouts
from hybrid3d.data.feed import PromptFeed
from hybrid3d.data.prompts import Prompt
from hybrid3d.job.job import Job
from hybrid3d.rewards.scoring import Scorer
from hybrid3d.rollout.collector import Collector

log = logging.getLogger(__name__)


def restore_pending(
    start: Path,
    step: int,
    job: Job,
    rank: int,
    feed: PromptFeed,
    collector: Collector,
    scorer: Scorer,
) -> None:
    """Load the checkpoint's pending rollout groups into the collector. Every rank must call this.

    The parallel layout may differ from the one that saved them. If the sampling settings or the
    prompts' text have changed, the saved tokens are discarded and those prompts are generated from
    the start.
    """
    index = rollouts.read_index(folder := start / rollouts.FOLDER)
    prompts = feed.prompts_at([stored.prompt for stored in index.groups])
    if change := _first_change(index, prompts, rollouts.settings_of(job.config)):
        log.warning(f"{change} has changed, so {len(prompts)} prompts in flight start again")
        collector.pending = collector.new_groups(prompts, step)
        return

    replicas, scored = job.generation.groups(), []
    by_file: dict[int, dict[tuple[int, int], Trajectory]] = defaultdict(dict)
    for number, (stored, prompt) in enumerate(zip(index.groups, prompts, strict=True)):
        ranks, group = replicas[number % len(replicas)], []
        for place, facts in enumerate(stored.trajectories):
            owner = ranks[(number // len(replicas) + place) % len(ranks)]
            group.append(each := Trajectory(prompt, number, facts.sampling, owner, sample=place))
            each.progress = facts.progress.restored()
            is_needed = rank in ranks if each.status is Status.STARTED else rank == owner
            if each.length and is_needed:
                by_file[facts.owner][number, place] = each
        collector.pending.append(group)
        scored += [group] * stored.scored
    for former_owner, trajectories in by_file.items():
        rollouts.read_tokens(folder, former_owner, trajectories, rank)
        for each in trajectories.values():
            if each.finished:  # rewards are not stored, as the reward function may be new
                scorer.begin([each])
    collector.score(scored)
    log.info(f"{len(prompts)} prompts in flight go on where they stopped")


def _first_change(
    index: rollouts.Index, prompts: list[Prompt], settings: Mapping[str, Any]
) -> str | None:
    for name, value in settings.items():
        if index.settings.get(name) != value:
            return name
    saved = [stored.prompt_crc32 for stored in index.groups]
    return None if saved == list(map(rollouts.prompt_crc32, prompts)) else "the prompts' text"
