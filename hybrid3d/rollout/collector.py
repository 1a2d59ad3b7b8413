"""Deciding which prompts to start, and when a step or a validation has enough responses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count, cycle
from math import inf

import numpy as np

from hybrid3d.batch.trajectory import Group, Status, Trajectory
from hybrid3d.batch.turn import SamplingParams
from hybrid3d.config import Config
from hybrid3d.config.schema import Sampling
from hybrid3d.data.prompts import Prompt
from hybrid3d.errors import StepError
from hybrid3d.job.schedule import schedule_of
from hybrid3d.rewards.scoring import Scorer
from hybrid3d.rollout.claims import Quota
from hybrid3d.rollout.filtering import FilterWatch, is_informative
from hybrid3d.rollout.replicas import Replicas
from hybrid3d.rollout.solved import SolvedWatch

TRAINING, VALIDATION = 0, 1  # the two streams of random numbers


class Collector:
    """Turns prompts into finished trajectories. Every method is a collective.

    `version` is the number of finished training steps, which identifies the weights that sample. A
    group is all the responses to one prompt.
    """

    def __init__(
        self,
        config: Config,
        replicas: Replicas,
        scorer: Scorer,
        prompts_per_epoch: int,
        note_solved: Callable[[Mapping[int, bool]], None] = lambda solved: None,
    ) -> None:
        self._config = config
        self.replicas = replicas
        self._scorer = scorer
        self._schedule = schedule_of(config)
        self._watch = FilterWatch(config.algorithm.filter_groups, prompts_per_epoch)
        self.solved = SolvedWatch(config, note_solved)
        # Groups that are drawn and not yet trained on. Only partial rollouts keep any for long.
        self.pending: list[Group] = []
        self._version = -1
        self._draws = 0  # batches of prompts, under that version
        self._longest: dict[str, int] = {}  # the last group's longest response, by file and row
        self.rounds = 0  # of generation, in the last step
        self.dropped = 0  # groups that were too stale, in the last step

    def collect(
        self, draw: Callable[[], list[Prompt]], version: int, between_rounds: Callable[[], None]
    ) -> list[Trajectory] | None:
        """Return a training step's trajectories, or None if the prompts run out first.

        It generates until `train_batch_size` groups have all their responses finished and pass
        DAPO's filter, if that is on. The oldest such groups are returned. `between_rounds` may
        raise on all ranks, to abandon the step.
        """
        filtering = self._config.algorithm.filter_groups
        wanted = self._config.data.train_batch_size
        self.dropped = self._drop_stale(version)
        for rounds in count(1):
            self.rounds = rounds
            kept = sum(map(_is_scored, self.pending))
            if kept < wanted:  # else new groups would only grow stale behind the spare ones
                self._top_up(draw, version)
            running = self._unscored()[: self._schedule.in_flight]
            if kept + len(running) < wanted and len(running) < self._schedule.per_round:
                self._watch.at_the_end_of_the_prompts(version)
                return None
            self._run_a_round(running, kept < wanted, version)
            if filtering.enable:
                self._filter(filtering.metric)
            whole = [group for group in self.pending if _is_whole(group)]
            if len(whole) >= wanted:
                break
            if rounds == filtering.max_num_gen_batches:
                raise StepError(
                    f"after algorithm.filter_groups.max_num_gen_batches={rounds} rounds, only "
                    f"{len(whole)} of {wanted} groups have differing scores: the task is too easy "
                    "or too hard"
                )
            between_rounds()
        self._watch.after_step(self.rounds)
        taken = sorted(whole, key=lambda group: -_lag(group, version))[:wanted]
        self._remove(taken)
        self.dropped += self._drop_stale(version + 1)
        return self._responses(taken)

    def generate(self, prompts: Sequence[Prompt], version: int) -> list[Trajectory]:
        """Sample `rollout.n` responses to each prompt, with new random numbers in each call."""
        groups = self.new_groups(prompts, version)
        self.rounds = 1
        self._run(groups, self._config.rollout.temperature, version)
        return self._responses(groups)

    def validate(self, batches: Iterable[list[Prompt]], version: int) -> list[Trajectory]:
        """Sample and score held-out prompts, with the same random numbers in every validation."""
        sampling = self._config.rollout.val_kwargs
        groups = []
        if not sampling.do_sample:
            sampling = sampling.model_copy(update={"temperature": 0.0})
        for number, prompts in enumerate(batches):
            new = self._seeded_groups(prompts, sampling, [VALIDATION, number])
            self._run(new, sampling.temperature, version)
            self._scorer.finish(trajectories := _numbered(new))
            for trajectory in trajectories:
                trajectory.routing = None  # nothing trains on it
            groups += new
        return _numbered(groups)

    def new_groups(self, prompts: Sequence[Prompt], version: int) -> list[Group]:
        """Return a group of empty training trajectories per prompt, with new seeds each call."""
        if version != self._version:
            self._version = version
            self._draws = 0
        self._draws += 1
        greedy_too = self._config.algorithm.adv_estimator == "remax"
        stream = [TRAINING, version + 1, self._draws]
        return self._seeded_groups(prompts, self._config.rollout, stream, greedy_too)

    def score(self, groups: list[Group]) -> None:
        """Wait for the rewards of these groups, all of whose responses have finished."""
        self._scorer.finish(self._responses(groups))

    def _unscored(self) -> list[Group]:
        return [group for group in self.pending if not _is_scored(group)]

    def _top_up(self, draw: Callable[[], list[Prompt]], version: int) -> None:
        """Draw prompts until `in_flight` pending groups are unscored, or no prompts are left."""
        while len(self._unscored()) < self._schedule.in_flight and (prompts := draw()):
            self.pending += self.new_groups(prompts, version)

    def _run_a_round(self, running: list[Group], needs_more: bool, version: int) -> None:
        """Generate until every group that would otherwise become too stale has finished.

        If `needs_more`, at least the schedule's `per_round` of the `running` groups must finish
        too.
        """
        groups = [*filter(_is_scored, self.pending), *running]
        groups.sort(key=lambda group: -_lag(group, version))
        due = self._schedule.count_due([_lag(group, version) for group in groups])
        wanted = self._schedule.per_round if needs_more else 0
        wanted -= sum(map(_is_whole, running))
        unfinished = [number for number, group in enumerate(groups) if not _is_whole(group)]
        quota = Quota(wanted, {number for number in unfinished if number < due})
        if wanted <= 0 and not quota.due:
            groups = []
        needs_all = max(wanted, len(quota.due)) >= len(unfinished)
        self._run(groups, self._config.rollout.temperature, version, None if needs_all else quota)

    def _run(
        self, groups: list[Group], temperature: float, version: int, quota: Quota | None = None
    ) -> None:
        """Generate the groups' responses.

        If some must queue, the groups start in the order of their prompts' longest responses when
        they were last sampled. Prompts that never were come first.
        """
        queued = not quota and sum(map(len, groups)) > self.replicas.places
        if queued:
            groups = sorted(groups, key=lambda g: -self._longest.get(g[0].prompt.where, inf))
        unfinished = [each for each in _numbered(groups) if not each.finished]
        self.replicas.run(unfinished, temperature, version, self._scorer.begin, quota)
        if queued:
            for group in groups:
                self._longest[group[0].prompt.where] = max(each.length for each in group)

    def _filter(self, metric: str) -> None:
        """Score the finished groups, and drop those whose responses are all equal in `metric`."""
        whole = [group for group in self.pending if _is_whole(group)]
        new = [group for group in whole if not _is_scored(group)]
        self.score(whole)
        dropped = [g for g in whole if not is_informative(self._responses([g]), metric)]
        self._remove(dropped)
        self.solved.after_scoring(self._responses(dropped))
        self._watch.after_round(new, kept=len(set(map(id, new)) - set(map(id, dropped))))

    def _drop_stale(self, version: int) -> int:
        """Drop the groups too stale to train on after `version` steps, and return how many."""
        stale = [group for group in self.pending if _lag(group, version) > self._schedule.max_lag]
        self._remove(stale)
        for each in (each for group in stale for each in group if each.prompt.agent):
            self.replicas.episodes.cancel(each)
        return len(stale)

    def _remove(self, groups: list[Group]) -> None:
        gone = set(map(id, groups))
        self.pending = [group for group in self.pending if id(group) not in gone]

    def _seeded_groups(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        stream: list[int],
        greedy_too: bool = False,
    ) -> list[Group]:
        """Return a group of empty trajectories per prompt, each with its own sampling seed.

        A seed derives from the run's seed, the integers in `stream` and the trajectory's index.
        """
        temperatures = [sampling.temperature] * sampling.n
        if greedy_too:
            temperatures.append(0.0)
        entropy = np.random.SeedSequence([self._config.rollout.seed, *stream])
        states = entropy.generate_state(len(prompts) * len(temperatures), np.uint64)
        seeds = iter((states >> np.uint64(1)).tolist())
        most = self._config.data.max_response_length
        stops = tuple(self._config.rollout.stop), tuple(self._config.rollout.stop_token_ids)
        groups: list[Group] = [[] for _ in prompts]
        for number, prompt in enumerate(prompts):
            room = self._config.rollout.max_model_len - len(prompt.ids)
            for temperature, limit in zip(temperatures, cycle(prompt.limits or [most])):
                options = next(seeds), temperature, sampling.top_p, sampling.top_k
                params = SamplingParams(min(limit, most, room), *options, *stops)
                groups[number].append(
                    Trajectory(prompt, number, params, sample=len(groups[number]))
                )
        return groups

    def _responses(self, groups: list[Group]) -> list[Trajectory]:
        """List the groups' sampled responses, each linked to any greedy baseline for ReMax."""
        n = self._config.rollout.n
        for group in groups:
            for each in group[:n]:
                each.greedy = group[n] if len(group) > n else None
        _numbered(groups)
        return [each for group in groups for each in group[:n]]


def _is_whole(group: Group) -> bool:
    return all(each.finished for each in group)


def _is_scored(group: Group) -> bool:
    """Tell whether a pending group has its rewards, which means that DAPO's filter has kept it."""
    return group[0].scored


def _lag(group: Group, version: int) -> int:
    """Count the steps that have finished since the group's first token was sampled."""
    begun = (each for each in group if each.length or each.status is Status.STARTED)
    return version - min((each.version for each in begun), default=version)


def _numbered(groups: list[Group]) -> list[Trajectory]:
    for number, group in enumerate(groups):
        for trajectory in group:
            trajectory.group = number
    return [trajectory for group in groups for trajectory in group]
