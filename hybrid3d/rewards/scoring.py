"""A response's score: the rule's, the reward model's and the overlong penalty, put together."""

import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from hybrid3d.config import Config
from hybrid3d.data.prompts import Prompt
from hybrid3d.errors import RunError
from hybrid3d.parallel_state.world import World
from hybrid3d.rewards.model import RewardModel
from hybrid3d.rewards.pool import RewardPool
from hybrid3d.rewards.worker import Details

log = logging.getLogger(__name__)

POLICIES = {"skip": "left out of training", "zero": "scored 0"}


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

    def finish(
        self, answers: Sequence[Answer], begun: Mapping[int, "Future[Any]"]
    ) -> list[Details]:
        """A collective. `begun` has this rank's calls, by the answer's index."""
        scores = []
        if self._model:  # first, so that the rule is scored meanwhile
            chats = [
                [*a.prompt.messages, {"role": "assistant", "content": a.text}] for a in answers
            ]
            scores = self._model.score(chats)
        results = self._rule(answers, begun) if self._has_rule else [{} for _ in answers]
        overlong = self._config.reward_kwargs.overlong_buffer_cfg
        for details in results if self._has_rule and (self._model or overlong.enable) else ():
            details["rule_score"] = details["score"]
        for details, score in zip(results, scores, strict=False):
            details["rm_score"] = score
            if self._has_rule:
                score += self._config.reward_model.rule_weight * details["score"]
            details["score"] = score

        for answer, details in zip(answers, results, strict=True):
            if overlong.enable:
                limit = self._config.reward_kwargs.max_resp_len
                penalty = overlong_penalty(
                    answer.tokens, limit, overlong.len, overlong.penalty_factor
                )
                details["score"] += penalty
                if overlong.log:
                    details |= {"overlong_reward": penalty, "overlong": penalty < 0}
        if broken := [
            answer
            for answer, details in zip(answers, results, strict=True)
            if not (math.isfinite(details["score"]) or details.get("timed_out"))
        ]:
            log.warning(
                f"{len(broken)} scores are not finite, and are left out: {_some_rows(broken)}"
            )
        return results

    def _rule(self, answers: Sequence[Answer], begun: Mapping[int, "Future[Any]"]) -> list[Details]:
        own: dict[int, Details | None] = {}
        if not self._pool.batch_form:
            own = {index: future.result() for index, future in begun.items()}
        elif self._world.rank == 0:  # the function may compare responses, so it gets them all
            columns = zip(*(_arguments(a.prompt, a.text) for a in answers), strict=True)
            whole = self._pool.submit("a batch", *map(list, columns)).result()
            own = dict(enumerate(whole or [None] * len(answers)))
        results = {k: v for share in self._world.gather(own) for k, v in share.items()}

        policy = self._config.on_timeout
        if late := [answer for index, answer in enumerate(answers) if results[index] is None]:
            problem = f"the reward took over reward.timeout={self._config.timeout} s"
            if policy == "stop":
                raise RunError(f"{problem} on {_some_rows(late)}")
            log.warning(
                f"{problem} on {len(late)} responses, {POLICIES[policy]}: {_some_rows(late)}"
            )
        stand_in = 0.0 if policy == "zero" else math.nan
        return [results[i] or {"score": stand_in, "timed_out": True} for i in range(len(answers))]
