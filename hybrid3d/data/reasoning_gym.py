"""Generates the rows of reasoning-gym's tasks. Each takes one turn, so none needs an agent."""

import difflib
import inspect
import logging
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from pydantic import BaseModel, Field

from hybrid3d.chat.messages import Message
from hybrid3d.config.environments import (
    HELD_OUT_SEED,
    NamedEnvironment,
    environments_of,
    read_options,
)
from hybrid3d.config.schema import REASONING_GYM, Agent, Config
from hybrid3d.errors import InputError, describe_exception

log = logging.getLogger(__name__)

SOURCE_PREFIX = f"{REASONING_GYM}/"  # A row's data source is this and its task's name.
TAG = "<answer>"
EXAMPLE_SEED = 2 * HELD_OUT_SEED
# A scorer with this in it runs the model's answer as Python. sympy's parser uses `eval` too.
RUNS_THE_ANSWER = re.compile(r"\b(eval|exec|parse_expr|sympify)\((\w*answer\w*)[,)]")


class Options(BaseModel, extra="forbid"):
    task: str
    config: dict[str, Any] = {}
    system_prompt: str | None = "default"
    shots: int = Field(0, ge=0, le=1000)
    allow_host_code: bool = False


def gym_files(agent: Agent) -> dict[str, Callable[[], Iterator[dict[str, Any]]]]:
    """Return a function that yields the rows, for each name of a reasoning-gym split."""
    return {
        entry.file_name(held_out): partial(_rows, entry, agent, held_out)
        for entry in environments_of(agent)
        if entry.type == REASONING_GYM
        for held_out in (False, True)
    }


def warn_if_the_scorer_is_replaced(config: Config) -> None:
    if gym_files(config.rollout.agent) and not config.reward.uses_built_in:
        log.warning(
            "your reward function scores reasoning-gym's rows too; for their own scorer, have "
            f"it call hybrid3d.rewards.compute_score when data_source begins with {SOURCE_PREFIX}"
        )


def _rows(entry: NamedEnvironment, agent: Agent, held_out: bool) -> Iterator[dict[str, Any]]:
    """Yield a split's rows. A small task repeats itself, so training skips held-out questions."""
    options = read_options(entry, Options)
    reserved = list(_items(entry, options, HELD_OUT_SEED, agent.val_tasks))
    questions = {item["question"] for item in reserved}
    system = _system_prompt(options)
    opening = [{"role": "system", "content": system}] if system else []
    is_tagged = TAG in (system or "")
    candidates = _items(entry, options, EXAMPLE_SEED, agent.train_tasks)
    examples = (item for item in candidates if item["question"] not in questions)
    for item in islice(examples, options.shots):
        opening += _solved(item, is_tagged, entry)
    if held_out:
        yield from (_row(item, options, opening, is_tagged) for item in reserved)
        return
    kept = 0
    for item in _items(entry, options, 0, agent.train_tasks):
        if item["question"] not in questions:
            kept += 1
            yield _row(item, options, opening, is_tagged)
    if not kept:
        raise InputError(
            f"{entry.kwargs_key}: {options.task} has so few questions that all are held out; "
            "lower agent.val_tasks, or widen its config"
        )


def _items(
    entry: NamedEnvironment, options: Options, seed: int, size: int
) -> Iterator[dict[str, Any]]:
    """Yield a task's items. reasoning-gym seeds each with `seed` plus its index."""
    gym = _library(entry)
    _check_task(entry, options, gym.factory.DATASETS)
    try:
        yield from gym.create_dataset(options.task, seed=seed, size=size, **options.config)
    except Exception as error:
        cause = describe_exception(error).splitlines()[0]
        raise InputError(f"{entry.kwargs_key}.config: {options.task}: {cause}") from error


def _library(entry: NamedEnvironment) -> Any:
    try:
        import reasoning_gym
    except ModuleNotFoundError as error:
        raise InputError(
            f"{entry.type_key}: {error}; pip install 'hybrid3d[reasoning-gym]'"
        ) from error
    return reasoning_gym


def _check_task(entry: NamedEnvironment, options: Options, tasks: dict[str, Any]) -> None:
    key = entry.kwargs_key
    task = options.task
    if task == "composite":
        raise InputError(f"{key}.task: list composite's tasks under agent.environments instead")
    if task not in tasks:
        nearest = ", ".join(difflib.get_close_matches(task, tasks, n=5, cutoff=0))
        raise InputError(f"{key}.task: reasoning-gym has no {task!r:.200}; it has {nearest}, ...")
    dataset, _ = tasks[task]
    runs_the_answer = RUNS_THE_ANSWER.search(inspect.getsource(dataset.score_answer))
    if runs_the_answer and not options.allow_host_code:
        raise InputError(
            f"{key}.task: the scorer of {task} runs the model's answer as Python, with your "
            f"files and credentials; set {key}.allow_host_code=true to accept that"
        )


def _system_prompt(options: Options) -> str | None:
    from reasoning_gym.utils import SYSTEM_PROMPTS

    return SYSTEM_PROMPTS.get(options.system_prompt, options.system_prompt)


def _solved(item: dict[str, Any], is_tagged: bool, entry: NamedEnvironment) -> list[Message]:
    """Return an item as an exchange, which shows the model how to answer."""
    if item["answer"] is None:
        raise InputError(f"{entry.kwargs_key}.shots: this task's items have no answers to show")
    answer = f"<answer>{item['answer']}</answer>" if is_tagged else item["answer"]
    return [{"role": "user", "content": item["question"]}, {"role": "assistant", "content": answer}]


def _row(
    item: dict[str, Any], options: Options, opening: list[Message], is_tagged: bool
) -> dict[str, Any]:
    # The item goes with its row, since some tasks would not give the same one in another process.
    # It stays as it is: some scorers would miss its tuples in JSON.
    for_the_scorer = {"config": options.config, "item": item, "is_tagged": is_tagged}
    return {
        "data_source": SOURCE_PREFIX + options.task,
        "agent_name": "single_turn_agent",
        "prompt": [*opening, {"role": "user", "content": item["question"]}],
        "reward_model": {"ground_truth": item["answer"] or ""},
        "extra_info": {REASONING_GYM: for_the_scorer},
    }
