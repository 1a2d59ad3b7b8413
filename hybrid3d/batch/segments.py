"""Splits a trajectory into its sequences: one, unless its agent rewrote the history."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybrid3d.batch.sample import Sample
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.batch.tree import Leaf
from hybrid3d.batch.turn import Tokens
from hybrid3d.vision.image import Images, between, moved


class SegmentTokens(NamedTuple):
    """One sequence of a trajectory."""

    prompt_ids: np.ndarray
    tokens: Tokens
    routing: np.ndarray | None = None
    images: Images = ()  # in its prompt and its tokens


class _Span(NamedTuple):
    """Where a sequence lies among a trajectory's tokens. The first has its prompt before them."""

    start: int
    response_start: int
    end: int
    trained_length: int
    first_id: int


def _spans(whole: Trajectory) -> Iterator[_Span]:
    later = whole.episode.segments if whole.episode else ()
    end = whole.length - sum(each.prompt_length + each.length for each in later)
    trained_length = whole.trained_length - sum(each.trained_length for each in later)
    yield _Span(0, 0, end, trained_length, whole.prompt.ids[0])
    for segment in later:
        start = end
        response_start = start + segment.prompt_length
        end = response_start + segment.length
        yield _Span(start, response_start, end, segment.trained_length, segment.first_id)


def _images(whole: Trajectory, span: _Span) -> Images:
    """Return the images of one sequence, placed within it."""
    offset = len(whole.prompt.ids)
    added = between(whole.images, offset + span.start, offset + span.end)
    if span.response_start == 0:
        return whole.prompt.images + added
    return moved(added, -offset - span.start)


def split(whole: Trajectory) -> list[SegmentTokens]:
    """Return the prompt and the response of each sequence. Only the owner rank may call this."""
    segments = []
    for number, span in enumerate(_spans(whole)):
        prompt_ids = whole.prompt.ids
        if number > 0:
            prompt_ids = whole.tokens.ids[span.start : span.response_start]
        tokens = whole.tokens.between(span.response_start, span.end)
        segments.append(SegmentTokens(prompt_ids, tokens, images=_images(whole, span)))
    return segments


def samples_of(whole: Trajectory) -> list[Sample]:
    """Return a sample for each sequence. Their outputs are the whole's trained tokens, in order.

    Only the owner has a later sequence's prompt. So its prefix is what it has in common with the
    first prompt, or else its first token. Responses that began under different weights share no
    prompt, as its expert routing may differ.
    """
    tree = whole.episode.tree if whole.episode else None
    samples: list[Sample] = []
    for number, span in enumerate(_spans(whole)):
        prefix = whole.prompt.ids
        start = span.start
        images = _images(whole, span)
        if number > 0:
            common = tree.common_length(0, number) if tree else 0
            common = min(common, len(prefix), span.response_start - span.start)
            prefix = prefix[:common] if common else np.array([span.first_id], np.int32)
            start += len(prefix)
            images = between(whole.prompt.images, 0, common) + between(images, common, span.end)
        routing = whole.routing
        if routing is not None:
            offset = len(whole.prompt.ids)
            routing = routing[offset + start - len(prefix) : offset + span.end - 1]
        sample = Sample(
            prefix=prefix,
            length=span.end - start,
            num_outputs=span.trained_length,
            owner=whole.owner,
            prefix_key=(whole.group, whole.version),
            leaf=Leaf(tree, number) if tree else None,
            images=images,
            ids=whole.tokens.ids[start : span.end],
            mask=whole.tokens.mask[start : span.end],
            routing=routing,
        )
        samples.append(sample)
    return samples
