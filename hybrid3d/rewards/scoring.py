"""Combine the reward functions, the reward model and the overlong penalty into one score."""

import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from hybrid3d import progress
from hybrid3d.batch.trajectory import Reward, Trajectory
from hybrid3d.config import Config
from hybrid3d.errors import RunError, StepError
from hybrid3d.parallel_state.world import World
from hybrid3d.rewards.arguments import Content, bring_together, content_of, response_for
from hybrid3d.rewards.functions import Unit
from hybrid3d.rewards.pool import RewardError, RewardPool
from hybrid3d.rewards.weighting import reward_of, weighted_sum

log = logging.getLogger(__name__)

POLICIES = {"skip": "left out of training", "zero": "scored 0"}


def _needs_scoring(trajectory: Trajectory) -> bool:
    """Tell whether a response is to be scored here: its agent gave no score, and did not fail."""
    return not (trajectory.episode and (trajectory.episode.score or trajectory.failed))


def _stand_in(policy: str) -> float:
    """Return the score of a response that has none. NaN leaves it out of training."""
    return 0.0 if policy == "zero" else math.nan


def _policy(wanted: str, config: Config) -> str:
    """Return what to do about a response without a score, when a key asks for `wanted`.

    A job that only validates first writes all its responses and metrics, and stops afterwards.
    """
    return "skip" if wanted == "stop" and config.trainer.val_only else wanted


def _some_rows(trajectories: Sequence[Trajectory]) -> str:
    rows = list(dict.fromkeys(each.prompt.where for each in trajectories))
    shown = "; ".join(rows[:5])
    return f"{shown} and {len(rows) - 5} more rows" if len(rows) > 5 else shown


def overlong_penalty(tokens: int, limit: int, buffer: int, factor: float) -> float:
    """Return DAPO's penalty, which grows linearly over the last `buffer` tokens to the limit."""
    return min(0.0, -factor * (tokens - (limit - buffer)) / buffer)


class LearnedReward(Protocol):
    def score(self, trajectories: Sequence[Trajectory]) -> list[float]: ...


class _Call(NamedTuple):
    """A call of one function, for the responses with these indices among those being scored."""

    function: int
    indices: Sequence[int]
    result: "Future[Any]"


class Scorer:
    """Sets the rewards of trajectories.

    A function of one response runs on the rank that owns it. A function of a group runs on the
    owner of its first response, and a batch function on rank 0.
    """

    def __init__(
        self,
        config: Config,
        pool: RewardPool,
        model: LearnedReward | None,
        read: Callable[[Sequence[Trajectory]], None],
        world: World,
    ) -> None:
        self._config, self._has_rule = config.reward, config.needs_rule_reward
        self._whole_config = config
        self._on_failure = _policy(config.rollout.agent.on_failure, config)
        self._on_timeout = _policy(config.reward.on_timeout, config)
        self._on_error = _policy(config.reward.on_error, config)
        self._pool, self._model, self._read, self._world = pool, model, read, world
        self._calls: WeakKeyDictionary[Trajectory, dict[int, Future[Any]]] = WeakKeyDictionary()

    def begin(self, trajectories: Sequence[Trajectory]) -> None:
        """Decode finished trajectories, and start the reward function on them in the background."""
        self._read(trajectories)
        for function, needs in enumerate(self._pool.needs):
            if needs.unit is not Unit.RESPONSE:
                continue
            with self._pool.held():
                for each in filter(_needs_scoring, trajectories):
                    content = content_of(each, needs.fields)
                    call = self._submit(function, each.prompt.where, [each], [content])
                    self._calls.setdefault(each, {})[function] = call

    def finish(self, trajectories: Sequence[Trajectory]) -> None:
        """Wait for the rewards that are missing, and set them on all ranks. A collective."""
        unscored = []
        for greedy, members in groupby(trajectories, lambda each: each.greedy):
            unscored += [t for t in [*members, greedy] if t and not t.scored]
        self._take_agents_results([each for each in unscored if not _needs_scoring(each)])
        if not (unscored := list(filter(_needs_scoring, unscored))):
            return
        # The reward model goes first, so that the reward function's calls run meanwhile.
        learned = self._model.score(unscored) if self._model else [None] * len(unscored)
        with self._world.watchdog.waiting(), progress.phase("reward"):
            rules = self._rule(unscored) if self._has_rule else [Reward(0.0)] * len(unscored)
        for trajectory, rule, score in zip(unscored, rules, learned, strict=True):
            trajectory.reward = self._combine(rule, score, trajectory.response_length)
        answered = (each for each in unscored if not (each.reward.timed_out or each.reward.error))
        if broken := [each for each in answered if not math.isfinite(each.score)]:
            log.warning(
                f"{len(broken)} scores are not finite, and are left out: {_some_rows(broken)}"
            )

    def _take_agents_results(self, trajectories: Sequence[Trajectory]) -> None:
        """Set the scores that agents gave, and treat failed episodes as `agent.on_failure` says."""
        failures = [(t, t.episode) for t in trajectories if t.episode and t.episode.failure]
        policy, fatal = self._on_failure, [pair for pair in failures if pair[1].fatal]
        if failures:
            first, episode = (fatal or failures)[0]
            problem = f"the agent failed on {first.prompt.where}: {episode.failure}"
            if fatal or policy == "stop":
                raise StepError(problem)
            log.warning(f"{len(failures)} episodes failed, {POLICIES[policy]}; {problem}")
        for each in trajectories:
            if each.episode and each.episode.score:
                each.reward = self._combine(
                    reward_of(each.episode.score), None, each.response_length
                )
            else:
                each.reward = Reward(_stand_in(policy))

    def _combine(self, rule: Reward, learned: float | None, length: int) -> Reward:
        score, parts, extras = rule.score, {}, self._config.reward_kwargs
        overlong = extras.overlong_buffer_cfg
        if self._has_rule and (learned is not None or overlong.enable):
            parts["rule_score"] = rule.score
        if learned is not None:
            parts["rm_score"] = learned
            score = learned + self._config.reward_model.rule_weight * rule.score
        if overlong.enable:
            limits = extras.max_resp_len, overlong.len, overlong.penalty_factor
            score += (penalty := overlong_penalty(length, *limits))
            if overlong.log:
                parts |= {"overlong_reward": penalty, "overlong": penalty < 0}
        return replace(rule, score=score, parts=parts)

    def _rule(self, trajectories: Sequence[Trajectory]) -> list[Reward]:
        """Wait for the reward functions, and return every trajectory's `Reward` on all ranks.

        Timeouts and errors are handled as `reward.on_timeout` and `reward.on_error` say. If the run
        must stop, all ranks raise a StepError.
        """
        calls = self._start_calls(trajectories)
        own: dict[tuple[int, int], Reward] | str
        try:
            own = self._wait_for_all(calls)
        except RunError as error:
            own = str(error)
        found: dict[tuple[int, int], Reward] = {}  # by response and function
        with progress.phase(progress.OTHER_RANKS):
            shares = self._world.gather(own)
        for share in shares:
            if isinstance(share, str):
                raise StepError(share)
            found |= share
        functions, needs = self._pool.functions, self._pool.needs
        rewards = []
        for index in range(len(trajectories)):
            parts = [found[index, function] for function in range(len(functions))]
            rewards.append(weighted_sum(functions, needs, parts))

        pairs = list(zip(trajectories, rewards, strict=True))
        if late := [each for each, reward in pairs if reward.timed_out]:
            problem = f"the reward took over reward.timeout={self._config.timeout} s"
            if any(needs.unit is not Unit.RESPONSE for needs in self._pool.needs):
                problem += " a response"
            if self._on_timeout == "stop":
                raise StepError(f"{problem} on {_some_rows(late)}")
            outcome = POLICIES[self._on_timeout]
            log.warning(f"{problem} on {len(late)} responses, {outcome}: {_some_rows(late)}")
        if errors := [reward.error for reward in rewards if reward.error]:
            outcome = POLICIES[self._on_error]
            log.warning(f"{len(errors)} responses got no score, {outcome}; {errors[0]}")
        return rewards

    def _submit(
        self, function: int, where: str, members: Sequence[Trajectory], contents: Sequence[Content]
    ) -> "Future[Any]":
        described = self._pool.functions[function]
        fields = self._pool.needs[function].fields
        responses = [
            response_for(self._whole_config, described, fields, each, content)
            for each, content in zip(members, contents, strict=True)
        ]
        return self._pool.submit(where, responses, function)

    def _start_calls(self, trajectories: Sequence[Trajectory]) -> list[_Call]:
        """Start the calls that `begin` has not, and return all of this rank's. A collective."""
        calls = []
        for function, needs in enumerate(self._pool.needs):
            if needs.unit is not Unit.RESPONSE:
                calls += self._start_joint_calls(function, trajectories)
                continue
            for index, each in enumerate(trajectories):
                if each.owner == self._world.rank:
                    calls.append(_Call(function, [index], self._calls[each][function]))
        return calls

    def _start_joint_calls(self, function: int, trajectories: Sequence[Trajectory]) -> list[_Call]:
        """Start a function that may compare responses, and so gets several. A collective."""
        needs = self._pool.needs[function]
        everyone = range(len(trajectories))
        if needs.unit is Unit.BATCH:
            hosted = [(0, list(everyone))]
        else:
            groups = [list(run) for _, run in groupby(everyone, lambda i: trajectories[i].group)]
            hosted = [(trajectories[indices[0]].owner, indices) for indices in groups]
        contents = bring_together(trajectories, hosted, needs.fields, self._world)
        calls = []
        for host, indices in hosted:
            if host != self._world.rank:
                continue
            members = [trajectories[index] for index in indices]
            where = "a batch" if needs.unit is Unit.BATCH else members[0].prompt.where
            result = self._submit(function, where, members, [contents[i] for i in indices])
            calls.append(_Call(function, indices, result))
        return calls

    def _wait_for_all(self, calls: Sequence[_Call]) -> dict[tuple[int, int], Reward]:
        """Return the rewards of these calls, by the indices of their response and function."""
        unit = "calls" if self._world.size == 1 else f"calls on 1 of {self._world.size} ranks"
        found = {}
        with progress.awaiting([call.result for call in calls], unit):
            for call in calls:
                rewards = self._wait(call.result, len(call.indices))
                for index, reward in zip(call.indices, rewards, strict=True):
                    found[index, call.function] = reward
        return found

    def _wait(self, call: "Future[Any]", responses: int) -> list[Reward]:
        """Return the rewards of a call's responses, with stand-ins for those that have none."""
        try:
            result = call.result()
        except RewardError as error:
            if self._on_error == "stop":
                raise
            score = _stand_in(self._on_error)
            failed = Reward(score, rule_score=score, error=str(error))
            scored = error.scored or [None] * responses
            return [reward_of(details) if details else failed for details in scored]
        if result is None:
            score = _stand_in(self._on_timeout)
            return [Reward(score, rule_score=score, timed_out=True)] * responses
        return list(map(reward_of, result))
