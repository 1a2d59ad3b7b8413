"""A response's score: the rule's, the reward model's and the overlong penalty, put together."""

import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from hybrid3d.config import Config
from hybrid3d.data.prompts import Prompt
from hybrid3d.errors import RunError, StepError
from hybrid3d.parallel_state.world import World
from hybrid3d.rewards.model import RewardModel
from hybrid3d.rewards.pool import RewardPool
from hybrid3d.rewards.worker import Details

log = logging.getLogger(__name__)

NOTHING: Mapping[str, Any] = {}
POLICIES = {"skip": "left out of training", "zero": "scored 0"}


class Reward(NamedTuple):
    """A response's score. The reward function's own keys never steer what hybrid3d does."""

    score: float  # the rule's, the reward model's and the overlong penalty together
    details: Mapping[str, Any] = NOTHING  # what the reward function returned beside its score
    rule_score: float | None = None  # the reward function's score alone
    timed_out: bool = False
    parts: Mapping[str, float] = NOTHING  # what the score is made of, if it has several parts

    @property
    def logged(self) -> dict[str, Any]:
        """Everything beside the score that metrics and dumps show."""
        return {**self.details, **self.parts} | ({"timed_out": True} if self.timed_out else {})


class Answer(NamedTuple):
    prompt: Prompt
    text: str
    tokens: int


def _arguments(prompt: Prompt, text: str) -> tuple[Any, ...]:
    extra = {"num_turns": 2, "rollout_reward_scores": {}} | prompt.extra_info  # as verl adds them
    return prompt.data_source, text, prompt.ground_truth, extra


def _some_rows(answers: Sequence[Answer]) -> str:
    rows = list(dict.fromkeys(answer.prompt.where for answer in answers))
    return "; ".join(rows[:5]) + f" and {len(rows) - 5} more rows" * (len(rows) > 5)


def overlong_penalty(tokens: int, limit: int, buffer: int, factor: float) -> float:
    return min(0.0, -factor * (tokens - (limit - buffer)) / buffer)


class Scorer:
    def __init__(
        self, config: Config, pool: RewardPool, model: RewardModel | None, world: World
    ) -> None:
        self._config, self._has_rule = config.reward, config.needs_rule_reward
        self._pool, self._model, self._world = pool, model, world

    def begin(self, prompt: Prompt, text: str) -> "Future[Any] | None":
        """Start on one response, on the one rank that answers for it, if the reward allows that."""
        if not self._has_rule or self._pool.batch_form:
            return None
        return self._pool.submit(prompt.where, *_arguments(prompt, text))

    def finish(self, answers: Sequence[Answer], begun: Mapping[int, "Future[Any]"]) -> list[Reward]:
        """A collective. `begun` has this rank's calls, by the answer's index."""
        learned: Sequence[float | None] = [None] * len(answers)
        if self._model:  # first, so that the rule is scored meanwhile
            chats = [
                [*a.prompt.messages, {"role": "assistant", "content": a.text}] for a in answers
            ]
            learned = self._model.score(chats)
        rules = self._rule(answers, begun) if self._has_rule else [Reward(0.0)] * len(answers)
        rewards = [*map(self._combine, rules, learned, answers)]
        if broken := [
            answer
            for answer, reward in zip(answers, rewards, strict=True)
            if not (math.isfinite(reward.score) or reward.timed_out)
        ]:
            log.warning(
                f"{len(broken)} scores are not finite, and are left out: {_some_rows(broken)}"
            )
        return rewards

    def _combine(self, rule: Reward, learned: float | None, answer: Answer) -> Reward:
        score, parts, extras = rule.score, {}, self._config.reward_kwargs
        overlong = extras.overlong_buffer_cfg
        if self._has_rule and (learned is not None or overlong.enable):
            parts["rule_score"] = rule.score
        if learned is not None:
            parts["rm_score"] = learned
            score = learned + self._config.reward_model.rule_weight * rule.score
        if overlong.enable:
            limits = extras.max_resp_len, overlong.len, overlong.penalty_factor
            score += (penalty := overlong_penalty(answer.tokens, *limits))
            if overlong.log:
                parts |= {"overlong_reward": penalty, "overlong": penalty < 0}
        return rule._replace(score=score, parts=parts)

    def _rule(self, answers: Sequence[Answer], begun: Mapping[int, "Future[Any]"]) -> list[Reward]:
        own: dict[int, Details | None] | str = {}
        try:
            if not self._pool.batch_form:
                own = {index: future.result() for index, future in begun.items()}
            elif self._world.rank == 0:  # the function may compare responses, so it gets them all
                columns = zip(*(_arguments(a.prompt, a.text) for a in answers), strict=True)
                whole = self._pool.submit("a batch", *map(list, columns)).result()
                own = dict(enumerate(whole or [None] * len(answers)))
        except RunError as error:
            own = str(error)
        results: dict[int, Details | None] = {}
        for share in self._world.gather(own):
            if isinstance(share, str):
                raise StepError(share)
            results |= share

        policy = self._config.on_timeout
        if late := [answer for index, answer in enumerate(answers) if results[index] is None]:
            problem = f"the reward took over reward.timeout={self._config.timeout} s"
            problem += " a response" * self._pool.batch_form
            if policy == "stop":
                raise StepError(f"{problem} on {_some_rows(late)}")
            log.warning(
                f"{problem} on {len(late)} responses, {POLICIES[policy]}: {_some_rows(late)}"
            )
        stand_in = 0.0 if policy == "zero" else math.nan
        return [
            Reward(found["score"], {k: v for k, v in found.items() if k != "score"}, found["score"])
            if (found := results[index])
            else Reward(stand_in, rule_score=stand_in, timed_out=True)
            for index in range(len(answers))
        ]
