"""Combine the reward function, the reward model and the overlong penalty into one score."""

import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

from hybrid3d import progress
from hybrid3d.batch.trajectory import Reward, Trajectory
from hybrid3d.config import Config
from hybrid3d.data.prompts import AGENT_FUNCTION, Prompt
from hybrid3d.errors import RunError, StepError
from hybrid3d.parallel_state.world import World
from hybrid3d.rewards.model import RewardModel
from hybrid3d.rewards.pool import RewardError, RewardPool
from hybrid3d.rewards.responses import RESPONSE_MESSAGES, what_the_model_wrote
from hybrid3d.rewards.results import Details

log = logging.getLogger(__name__)

POLICIES = {"skip": "left out of training", "zero": "scored 0"}


def reward_arguments(
    config: Config, prompt: Prompt, num_turns: int, text: str | None, extra_fields: Any
) -> tuple[Any, ...]:
    """Return the data source, the text, the ground truth and the extra info of a response."""
    added = {"num_turns": num_turns, "rollout_reward_scores": {}}
    extra = added | prompt.extra_info | dict(extra_fields or {})  # as verl adds them
    if config.reward.reward_manager.name == "gdpo":
        extra["experiment_name"] = config.trainer.experiment_name
    # The text of an agent function's episode is its last answer.
    has_replies = prompt.agent not in (None, AGENT_FUNCTION)
    if has_replies and not config.reward.custom_reward_function.path:
        text = what_the_model_wrote(extra_fields[RESPONSE_MESSAGES])
    return prompt.data_source, text, prompt.ground_truth, extra


def _needs_scoring(trajectory: Trajectory) -> bool:
    """Tell whether a response is to be scored here: its agent gave no score, and did not fail."""
    return not (trajectory.episode and (trajectory.episode.score or trajectory.failed))


def _reward_of(details: Details) -> Reward:
    others = {key: value for key, value in details.items() if key != "score"}
    return Reward(details["score"], others, details["score"])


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


class Scorer:
    """Sets the rewards of trajectories.

    The reward function runs on the rank that owns the trajectory, except that a batch function runs
    on rank 0.
    """

    def __init__(
        self,
        config: Config,
        pool: RewardPool,
        model: RewardModel | None,
        read: Callable[[Sequence[Trajectory]], None],
        world: World,
    ) -> None:
        self._config, self._has_rule = config.reward, config.needs_rule_reward
        self._arguments = partial(reward_arguments, config)
        self._on_failure = _policy(config.rollout.agent.on_failure, config)
        self._on_timeout = _policy(config.reward.on_timeout, config)
        self._on_error = _policy(config.reward.on_error, config)
        self._pool, self._model, self._read, self._world = pool, model, read, world
        self._calls: WeakKeyDictionary[Trajectory, Future[Any]] = WeakKeyDictionary()

    def begin(self, trajectories: Sequence[Trajectory]) -> None:
        """Decode finished trajectories, and start the reward function on them in the background."""
        self._read(trajectories)
        if self._has_rule and not self._pool.batch_form:
            for each in filter(_needs_scoring, trajectories):
                arguments = self._arguments(
                    each.prompt, each.num_turns, each.text, each.extra_fields
                )
                self._calls[each] = self._pool.submit(each.prompt.where, *arguments)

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
                    _reward_of(each.episode.score), None, each.response_length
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
        """Wait for the reward function, and return every trajectory's `Reward` on all ranks.

        Timeouts and errors are handled as `reward.on_timeout` and `reward.on_error` say. If the run
        must stop, all ranks raise a StepError.
        """
        own: dict[int, Reward] | str
        try:
            own = self._own_rewards(trajectories)
        except RunError as error:
            own = str(error)
        found: dict[int, Reward] = {}
        with progress.phase(progress.OTHER_RANKS):
            shares = self._world.gather(own)
        for share in shares:
            if isinstance(share, str):
                raise StepError(share)
            found |= share
        rewards = [found[index] for index in range(len(trajectories))]

        pairs = list(zip(trajectories, rewards, strict=True))
        if late := [each for each, reward in pairs if reward.timed_out]:
            problem = f"the reward took over reward.timeout={self._config.timeout} s"
            if self._pool.batch_form:
                problem += " a response"
            if self._on_timeout == "stop":
                raise StepError(f"{problem} on {_some_rows(late)}")
            outcome = POLICIES[self._on_timeout]
            log.warning(f"{problem} on {len(late)} responses, {outcome}: {_some_rows(late)}")
        if errors := [reward.error for reward in rewards if reward.error]:
            outcome = POLICIES[self._on_error]
            log.warning(f"{len(errors)} responses got no score, {outcome}; {errors[0]}")
        return rewards

    def _own_rewards(self, trajectories: Sequence[Trajectory]) -> dict[int, Reward]:
        own = {i: each for i, each in enumerate(trajectories) if each.owner == self._world.rank}
        if not self._pool.batch_form:
            calls = {index: self._calls[each] for index, each in own.items()}
            unit = "calls" if self._world.size == 1 else f"calls on 1 of {self._world.size} ranks"
            with progress.awaiting(calls.values(), unit):
                return {index: self._wait(call, 1)[0] for index, call in calls.items()}
        # A function of the batch form may compare responses, so one call on rank 0 gets them all.
        shares = self._world.gather_on_rank0({i: (t.text, t.extra_fields) for i, t in own.items()})
        if not (texts := {index: text for share in shares for index, text in share.items()}):
            return {}
        rows = (
            self._arguments(each.prompt, each.num_turns, *texts[index])
            for index, each in enumerate(trajectories)
        )
        call = self._pool.submit("a batch", *map(list, zip(*rows, strict=True)))
        with progress.awaiting([call], "calls"):
            return dict(enumerate(self._wait(call, len(trajectories))))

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
            return [_reward_of(details) if details else failed for details in scored]
        if result is None:
            score = _stand_in(self._on_timeout)
            return [Reward(score, rule_score=score, timed_out=True)] * responses
        return list(map(_reward_of, result if self._pool.batch_form else [result]))
