"""Puts together what a reward function is told of a response."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybrid3d.batch.segments import split
from hybrid3d.batch.trajectory import PROMPT_MESSAGES, Trajectory
from hybrid3d.chat.messages import images_in
from hybrid3d.config import Config
from hybrid3d.data.prompts import AGENT_FUNCTION
from hybrid3d.parallel_state.world import World
from hybrid3d.rewards.functions import Response, RewardFunction
from hybrid3d.rewards.responses import RESPONSE_MESSAGES, what_the_model_wrote
from hybrid3d.vision.image import Image


class Content(NamedTuple):
    """The part of a response that only its owner has."""

    text: str | None
    extra_fields: Mapping[str, Any]
    ids: np.ndarray | None = None
    images: Sequence[Image] = ()  # those that an episode has added


def content_of(trajectory: Trajectory, fields: Collection[str]) -> Content:
    """Return the content for a function that needs these optional fields of `Response`."""
    ids = None
    if "ids" in fields:
        ids = np.concatenate([segment.tokens.ids for segment in split(trajectory)])
    images = _added_images(trajectory) if "images" in fields else []
    return Content(trajectory.text, trajectory.extra_fields or {}, ids, images)


def _added_images(trajectory: Trajectory) -> list[Image]:
    """List the images beyond its row's, without those that a sequence's prompt only repeats."""
    if not trajectory.prompt.agent:
        return []
    known = set(images_in(trajectory.prompt.messages))
    added: list[Image] = []
    for segment in split(trajectory):
        known.update(added)
        for each in segment.images:
            if each.start >= len(segment.prompt_ids) or each.image not in known:
                added.append(each.image)
    return added


def bring_together(
    trajectories: Sequence[Trajectory],
    hosted: Sequence[tuple[int, Sequence[int]]],
    fields: Collection[str],
    world: World,
) -> dict[int, Content]:
    """Return the contents of the responses that this rank hosts, by index. A collective.

    Each item of `hosted` has a rank, and the indices of responses that it needs.
    """
    outgoing: dict[int, dict[int, Content]] = defaultdict(dict)
    sources = set()
    for host, indices in hosted:
        for index in indices:
            each = trajectories[index]
            if each.owner == world.rank:
                outgoing[host][index] = content_of(each, fields)
            if host == world.rank:
                sources.add(each.owner)
    shares = world.exchange(set(outgoing), sources, outgoing.__getitem__)
    return {index: content for share in shares.values() for index, content in share.items()}


def response_for(
    config: Config,
    function: RewardFunction,
    fields: Collection[str],
    trajectory: Trajectory,
    content: Content,
) -> Response:
    """Return what a function that needs these optional `fields` is sent. Any rank may call this."""
    prompt = trajectory.prompt
    added = {"num_turns": trajectory.num_turns, "rollout_reward_scores": {}}
    extra = added | prompt.extra_info | dict(content.extra_fields)  # as verl adds them
    if config.reward.reward_manager.name == "gdpo":
        extra["experiment_name"] = config.trainer.experiment_name
    text = content.text
    # The text of an agent function's episode is its last answer.
    has_replies = prompt.agent not in (None, AGENT_FUNCTION)
    if has_replies and function.is_built_in:
        text = what_the_model_wrote(content.extra_fields[RESPONSE_MESSAGES])
    messages = content.extra_fields.get(PROMPT_MESSAGES, prompt.messages)
    return Response(
        prompt.data_source,
        text,
        prompt.ground_truth,
        extra,
        prompt=messages if "prompt" in fields else None,
        row=dict(prompt.columns) if "row" in fields else None,
        finish_reason=trajectory.finish_reason,
        ids=content.ids,
        is_episode=prompt.agent is not None,
        step=trajectory.last_version,
        images=[*images_in(prompt.messages), *content.images] if "images" in fields else None,
    )
