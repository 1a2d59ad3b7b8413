"""Tries an RL job's data, reward and tools."""

import json
import math
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from hybrid3d.agents.parsers import FunctionCall
from hybrid3d.agents.runner import Runner
from hybrid3d.batch.trajectory import Reward, Status, Trajectory
from hybrid3d.chat.files import actors_chat_format
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import Message, calls_of, texts
from hybrid3d.chat.splicing import ids_after_turn
from hybrid3d.commands.check.common import (
    conclude,
    leaks,
    read_config,
    show,
    show_format,
    show_images,
    spread,
    with_short_images,
)
from hybrid3d.commands.check.environments import try_environments
from hybrid3d.config import Config
from hybrid3d.config.environments import environments_of
from hybrid3d.config.keys import ROLLOUT
from hybrid3d.config.programs import TRAINING
from hybrid3d.data.feed import PromptFeed
from hybrid3d.data.prompts import NO_AGENTS, Prompt, selected_tools
from hybrid3d.data.reasoning_gym import SOURCE_PREFIX
from hybrid3d.errors import InputError, RunError
from hybrid3d.job.roles import read_model, read_role
from hybrid3d.job.vision import actors_processor
from hybrid3d.parallel_state.world import World
from hybrid3d.ppo.algorithm import choose_algorithm
from hybrid3d.rewards.arguments import Content, response_for
from hybrid3d.rewards.functions import Unit
from hybrid3d.rewards.pool import RewardPool
from hybrid3d.rewards.responses import RESPONSE_MESSAGES
from hybrid3d.rewards.weighting import reward_of, weighted_sum
from hybrid3d.startup.inputs import check_scorable
from hybrid3d.vision.pack import ImagePack

ROWS, MAX_SOURCES = 3, 20  # whose rewards are tried
WRONG_ANSWER = "I do not know."
OWN_COMPONENTS = "rule_score", "rm_score", "overlong_reward"  # which hybrid3d adds to a reward's
# An argument for a tool, by its type in the schema.
EXAMPLES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def check(
    arguments: Sequence[str], responses: Sequence[str], calls: Sequence[Sequence[str]]
) -> int:
    """Print what the model, the reward and the tools will see, or raise an InputError."""
    config = read_config(arguments, TRAINING)
    choose_algorithm(config)
    folder, model = read_role(config, "actor", read_model)
    with ExitStack() as resources:
        pool = resources.enter_context(closing(RewardPool(_with_one_worker(config), 1)))
        chat = actors_chat_format(folder, config, actors_processor(config, folder, model))
        runner = None
        if config.rollout.has_agents:
            runner = Runner(config, chat, model.vocab_size)
            resources.callback(runner.close)
        alone = World(0, 1, 1, torch.device("cpu"), 1, timedelta(0), None)
        feed = PromptFeed(
            config,
            chat,
            model.vocab_size,
            alone,
            agents=runner.agents if runner else NO_AGENTS,
            pack=resources.enter_context(closing(ImagePack())),
        )
        prompts = list[Prompt]()
        feed.check_each(prompts.append)
        _show_data(config, feed, prompts, chat)
        critic = ", with a critic" * config.critic.enable
        estimator, n = config.algorithm.adv_estimator, config.rollout.n
        show("learning", f"adv_estimator={estimator}{critic}; rollout.n={n}")
        environments = runner.environments if runner else {}
        self_scoring = [name for name, each in environments.items() if each.gives_scores]
        scored = [each for each in prompts if each.agent not in self_scoring]
        warnings = _odd_rows(config, chat, scored, runner.agents.tools if runner else [], pool)
        if runner and not any(row.agent for row in prompts):
            warnings.append(
                f"no row uses the tools. Set {ROLLOUT}.agent.default_agent_loop=tool_agent."
            )
        # An environment's rows may differ only in what `reset` makes of them.
        held_out = [row for row in prompts[feed.training_size :] if row.agent not in environments]
        warnings += leaks(prompts[: feed.training_size], held_out)
        if runner and environments:
            limit = config.data.max_prompt_length
            warnings += try_environments(runner, chat, prompts, calls, limit)
            own_tools = {name for each in environments.values() for name in each.schemas}
            calls = [call for call in calls if call[0] not in own_tools]
        if config.needs_rule_reward and scored:
            pool.wait_until_ready()
            pool.check_columns(feed.column_names())
            if config.reward.uses_built_in:
                feed.check_each(check_scorable)
            rows = _some_rows(scored)
            warnings += _try_reward(config, chat, pool, rows, responses)
            if runner and runner.agents.tools:
                warnings += _try_replies(config, chat, pool, [row for row in rows if row.agent])
        if runner and (prompt := next((each for each in prompts if each.agent), None)):
            warnings += _try_tools(runner, prompt, calls)
        elif calls:
            raise InputError("--call: no row has tools")
    conclude(warnings, "hybrid3d plan")
    return 0


def _with_one_worker(config: Config) -> Config:
    """Return the config with one reward worker, which gives up on a failing call soon."""
    reward = config.reward.model_copy(
        update={"num_workers": 1, "retries": min(config.reward.retries, 2)}
    )
    return config.model_copy(update={"reward": reward})


def _show_data(config: Config, feed: PromptFeed, prompts: list[Prompt], chat: ChatFormat) -> None:
    sources = Counter(each.data_source for each in prompts).most_common(MAX_SOURCES)
    show(
        "data",
        f"{feed.training_size} training and {feed.validation_size} validation prompts, for "
        f"{feed.order.total_steps} steps\n" + ", ".join(f"{name}: {n}" for name, n in sources),
    )
    if feed.order.shares:
        show("shares", "\n".join(feed.order.shares))
    environments = [each.name for each in environments_of(config.rollout.agent)]
    lengths = spread([len(each.ids) for each in prompts])
    if any(each.agent in environments for each in prompts):
        lengths += ", without what an environment adds"
    show("tokens", f"{lengths}; data.max_prompt_length is {config.data.max_prompt_length}")
    show_images([each.images for each in prompts])
    show_format(chat)
    first = prompts[0]
    if first.agent not in environments:
        _show_prompt(chat, first)
    if (pictured := next((each for each in prompts if each.images), first)) is not first:
        _show_prompt(chat, pictured)


def _show_prompt(chat: ChatFormat, prompt: Prompt) -> None:
    text = with_short_images(chat, chat.decode(prompt.ids))
    show("prompt", f"{prompt.where}, as the model sees it:\n{text}")


def _odd_rows(
    config: Config,
    chat: ChatFormat,
    prompts: list[Prompt],
    tools: Collection[str],
    pool: RewardPool,
) -> list[str]:
    """Return a warning for each kind of row that trains, but is seldom what was meant."""
    needs_truth = config.needs_rule_reward and not any(each.fields for each in pool.needs)
    kinds = {
        "have no reward_model.ground_truth": lambda row: needs_truth and row.ground_truth is None,
        "end with an assistant's message, so the model may be shown the answer": lambda row: (
            row.messages and row.messages[-1]["role"] == "assistant"
        ),
        f"show a call of a tool that is none of {', '.join(tools)}": lambda row: (
            row.agent == "tool_agent" and _called_tools(chat, row).difference(tools)
        ),
    }
    return [
        f"{len(rows)} of {len(prompts)} rows {text}. The first is {rows[0].where}."
        for text, is_odd in kinds.items()
        if (rows := list(filter(is_odd, prompts)))
    ]


def _called_tools(chat: ChatFormat, prompt: Prompt) -> set[str]:
    """Return the names of the tools that the assistant calls in a prompt."""
    calls = []
    for message in chat.prepare(prompt.where, prompt.messages):
        if message["role"] == "assistant":
            calls += calls_of(message) + chat.read("\n".join(texts(message)), "").calls
    return {call["function"]["name"] for call in calls}


def _some_rows(prompts: list[Prompt]) -> list[Prompt]:
    """Return the first row of each data source and type of truth, and a few from all over."""
    by_source = {(each.data_source, type(each.ground_truth)): each for each in reversed(prompts)}
    scattered = prompts[:: -(-len(prompts) // ROWS)]
    return list(
        {each.where: each for each in [*scattered, *by_source.values()][:MAX_SOURCES]}.values()
    )


def _try_reward(
    config: Config, chat: ChatFormat, pool: RewardPool, rows: list[Prompt], given: Sequence[str]
) -> list[str]:
    """Score the user's responses, or else each row's ground truth, and a wrong and an empty one."""
    flat = []  # the rows on which every response has scored the same
    any_finite = False
    for prompt in rows:
        lines = [_with_truth(prompt)]
        scores = set()
        for text in given or [*_right_answers(prompt), WRONG_ANSWER, ""]:
            message = chat.read(text, "").message
            details = _score(config, chat, pool, prompt, text, [message])
            scores.add(str(details["score"]))  # NaN equals itself as text.
            any_finite |= math.isfinite(details["score"])
            lines.append(f"{text!r:<28.60} {json.dumps(details, default=str):.300}")
        show("reward", "\n".join(lines))
        if len(scores) == 1:
            flat.append(prompt)
    if not any_finite:
        raise InputError("no score above is a finite number, so nothing would be trained")
    if given or not flat:
        return []
    return [
        f"on {len(flat)} of the {len(rows)} rows above, all responses score the same. The first is "
        f"{_with_truth(flat[0])}. Try a right answer with --response TEXT."
    ]


def _right_answers(prompt: Prompt) -> list[str]:
    truth = str(prompt.ground_truth)
    if prompt.data_source.startswith(SOURCE_PREFIX):
        return [truth, f"<answer>{truth}</answer>"]
    return [truth, f"#### {truth}", f"\\boxed{{{truth}}}"]


def _try_replies(
    config: Config, chat: ChatFormat, pool: RewardPool, rows: list[Prompt]
) -> list[str]:
    """Return a warning if a tool's reply earns the reward for a model that gives no answer."""

    def score(prompt: Prompt, reply: str) -> float:
        messages = [{"role": "tool", "name": "tool", "tool_call_id": "call_0", "content": reply}]
        between = ids_after_turn(chat, -1, prompt.messages, messages)
        text = chat.decode(between, skip_special_tokens=True) + WRONG_ANSWER
        messages = [chat.read("", "").message, *messages, chat.read(WRONG_ANSWER, "").message]
        return _score(config, chat, pool, prompt, text, messages)["score"]

    for prompt in rows:
        baseline = score(prompt, WRONG_ANSWER)
        for reply in _right_answers(prompt):
            if score(prompt, reply) > baseline:
                return [
                    f"a tool's reply alone earns the reward: on {prompt.where}, the reply "
                    f"{reply!r:.100} and then {WRONG_ANSWER!r} scores more than a wrong reply. "
                    f"solution_str has the replies; score extra_info[{RESPONSE_MESSAGES!r}][-1]."
                ]
    return []


def _with_truth(prompt: Prompt) -> str:
    return f"{prompt.where}, whose ground truth is {prompt.ground_truth!r:.100}"


def _score(
    config: Config,
    chat: ChatFormat,
    pool: RewardPool,
    prompt: Prompt,
    text: str,
    messages: list[Message],
) -> Any:
    extra: dict[str, Any] = {RESPONSE_MESSAGES: messages}
    if prompt.agent:
        extra |= {"tool_rewards": [], "turn_scores": []}
    content = Content(text, extra, np.array(chat.encode([text])[0], np.int32))
    parts = [_call(config, pool, number, prompt, content) for number in range(len(pool.functions))]
    reward = weighted_sum(pool.functions, pool.needs, parts)
    details = {"score": reward.score, **reward.details}
    wanted = config.algorithm.gdpo_reward_keys * (config.algorithm.adv_estimator == "gdpo")
    if missing := [name for name in wanted if name not in details and name not in OWN_COMPONENTS]:
        raise InputError(
            f"algorithm.gdpo_reward_keys: the reward has no {missing[0]!r} on {prompt.where}"
        )
    return details


def _call(
    config: Config, pool: RewardPool, function: int, prompt: Prompt, content: Content
) -> Reward:
    """Return one function's reward. A function of a group gets `rollout.n` equal responses."""
    where = f"{_with_truth(prompt)}, for the response {content.text!r:.200}"
    needs = pool.needs[function]
    finished = Trajectory(prompt, 0, status=Status.COMPLETED)
    response = response_for(config, pool.functions[function], needs.fields, finished, content)
    count = config.rollout.n if needs.unit is Unit.GROUP else 1
    try:
        found = pool.submit(where, [response] * count, function).result()
    except RunError as error:
        raise InputError(str(error)) from None
    if found is None:
        raise InputError(
            f"the reward took over reward.timeout={config.reward.timeout} s on {where}"
        )
    return reward_of(found[0])


def _try_tools(runner: Runner, prompt: Prompt, given: Sequence[Sequence[str]]) -> list[str]:
    """Make the user's calls, or else call each of a row's tools with made-up arguments."""
    tools, warnings = selected_tools(prompt, runner.agents.tools), []
    for name, arguments in given or [(name, _made_up(each)) for name, each in tools.items()]:
        reply = runner.try_tool(FunctionCall(name=name, arguments=arguments), prompt)
        show("tool", f"{name}({arguments}) replies {reply.text!r:.500}")
        if faults := set(reply.events) - {"truncated_replies"}:
            if given or faults != {"tool_errors"}:
                raise InputError(f"the tool {name} failed: {reply.text}")
            warnings.append(
                f"{name} raised an error on made-up arguments. Try real ones: --call {name} JSON"
            )
    return warnings


def _made_up(schema: dict[str, Any]) -> str:
    """Return JSON with an argument of the right type for each of a tool's parameters."""
    properties = (schema["function"].get("parameters") or {}).get("properties") or {}
    return json.dumps({key: _example(each) for key, each in properties.items()})


def _example(schema: dict[str, Any]) -> Any:
    return (schema.get("enum") or [EXAMPLES.get(str(schema.get("type")), "1")])[0]
