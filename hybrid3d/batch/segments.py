"""Splits the trajectory of an episode that rewrote its history into its sequences."""

from dataclasses import replace

import numpy as np

from hybrid3d.batch.trajectory import Tokens, Trajectory
from hybrid3d.data.prompts import Prompt


def split(whole: Trajectory, own_prompts: bool = False) -> list[Trajectory]:
    """Return a trajectory for each segment. Their trained tokens are the whole's, in order.

    Only the owner has a later segment's prompt. So its first token stands as the prompt, and the
    rest as masked tokens, unless the owner asks for `own_prompts`.
    """
    if not (later := whole.episode.segments if whole.episode else ()):
        return [whole]
    end = whole.length - sum(each.prompt_length + each.length for each in later)
    trained = whole.trained_length - sum(each.trained_length for each in later)
    parts = [_part(whole, whole.prompt, 0, end, trained)]
    for segment in later:
        begin, end = end, end + segment.prompt_length + segment.length
        ids = np.array([segment.first_id], np.int32)
        if own_prompts:
            ids = whole.tokens.ids[begin : begin + segment.prompt_length]
        prompt = whole.prompt._replace(ids=ids)
        parts.append(_part(whole, prompt, begin + len(ids), end, segment.trained_length))
    return parts


def _part(whole: Trajectory, prompt: Prompt, start: int, end: int, trained: int) -> Trajectory:
    """Return the trajectory whose response is `whole`'s tokens from `start` to `end`."""
    tokens, routing = Tokens(*(array[start:end] for array in whole.tokens)), whole.routing
    if routing is not None:
        offset = len(whole.prompt.ids)
        routing = routing[offset + start - len(prompt.ids) : offset + end - 1]
    episode = whole.episode and whole.episode._replace(segments=())
    return replace(
        whole,
        prompt=prompt,
        tokens=tokens,
        routing=routing,
        episode=episode,
        length=end - start,
        trained_length=trained,
    )
