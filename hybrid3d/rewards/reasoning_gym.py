"""Scores a response to one of reasoning-gym's tasks with that task's own scorer."""

import json
from functools import cache
from typing import Any

from hybrid3d.config.schema import REASONING_GYM
from hybrid3d.data.reasoning_gym import SOURCE_PREFIX


def gym_score(data_source: str, response: str, extra_info: dict[str, Any]) -> dict[str, Any]:
    """Return the scorer's `score`, which may be partial credit, and `acc` for a full one."""
    from reasoning_gym.utils import extract_answer

    if REASONING_GYM not in extra_info:
        raise ValueError(f"{data_source} scores only the rows that agent.environment generates")
    given = extra_info[REASONING_GYM]
    if messages := extra_info.get("response_messages"):  # They have the reasoning apart.
        response = messages[-1].get("content") or ""
    answer = extract_answer(response) if given["is_tagged"] else response.strip()
    dataset = _dataset(data_source.removeprefix(SOURCE_PREFIX), json.dumps(given["config"]))
    try:
        score = float(dataset.score_answer(answer, given["item"])) if answer else 0.0
    except Exception as error:  # Some scorers raise on an answer of the wrong form.
        return {"score": 0.0, "acc": False, "scorer_error": repr(error)}
    return {"score": score, "acc": score >= 1}


@cache
def _dataset(task: str, config: str) -> Any:
    from reasoning_gym import create_dataset

    return create_dataset(task, seed=0, size=1, **json.loads(config))
