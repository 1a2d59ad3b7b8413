"""Defines the excerpt of a step's responses that a run keeps and that the report shows."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NotRequired, TypedDict

from hybrid3d.monitor.selection import Outline
from hybrid3d.terminal import printable

STEP_BYTES = 256 * 2**10
MAX_CHARACTERS = 12_800  # of one text
MIN_CHARACTERS = 200
CHARACTERS_PER_TURN = 50  # Where texts are cut to N characters, an episode keeps N / 50 turns.
MAX_COMPONENTS = 32
GAP = re.compile(r"\n\[([\d,]{1,20}) characters are left out\]\n")


class Turn(TypedDict):
    number: int  # from 1; a gap in the numbers stands for turns that are left out
    role: str  # assistant, environment, or history for the prompt of a later segment
    content: str


class Response(TypedDict):
    score: float | None
    advantage: float | None
    tokens: int
    finish_reason: str | None
    failure: str | None
    components: dict[str, float]  # the reward's other numbers
    turns: list[Turn]


class GroupExcerpt(TypedDict):
    source: str
    why: list[str]  # what makes it notable, if anything
    input: str
    truth: str
    responses: list[Response]


class StepExcerpt(TypedDict):
    groups_by_source: dict[str, int]  # of the whole step, as is the next
    total_responses: int
    groups: list[GroupExcerpt]  # the notable ones first
    thumbnails: NotRequired[dict[str, str]]  # JPEG files in base64, by the name in a text's label


def as_json(value: Any) -> str:
    """Write ASCII JSON that can stand inside an HTML script element, whatever text it holds."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def finite(value: Any) -> float | None:
    """Return a finite number as it is, and None for anything else."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int) else None


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def source_name(source: Any) -> str:
    return printable(as_text(source))


def components_of(values: Mapping[str, Any]) -> dict[str, float]:
    numbers = ((str(name), value) for name, value in values.items() if finite(value) is not None)
    return dict(islice(numbers, MAX_COMPONENTS))


def numbered(turns: Sequence[Mapping[str, str]]) -> list[Turn]:
    return [
        Turn(number=number, role=turn["role"], content=turn["content"])
        for number, turn in enumerate(turns, 1)
    ]


def step_excerpt(
    outlines: Sequence[Outline], total_responses: int, groups: list[GroupExcerpt]
) -> StepExcerpt:
    counts = Counter(outline.source for outline in outlines)
    return StepExcerpt(
        groups_by_source={source_name(source): count for source, count in counts.items()},
        total_responses=total_responses,
        groups=groups,
    )


def cut(text: str, limit: int = MAX_CHARACTERS) -> str:
    """Replace the middle of a long text by a count, which includes that of any earlier cut."""
    if len(text) <= limit:
        return text
    half = limit // 2
    middle = text[half:-half]
    left_out = len(middle)
    for gap in GAP.finditer(middle):
        left_out += int("0" + gap[1].replace(",", "")) - len(gap[0])
    return f"{text[:half]}\n[{left_out:,} characters are left out]\n{text[-half:]}"


def cut_response(response: Response, limit: int = MAX_CHARACTERS) -> Response:
    turns = response["turns"]
    half = limit // CHARACTERS_PER_TURN // 2
    if len(turns) > 2 * half:
        turns = turns[:half] + turns[-half:]
    return {
        **response,
        "failure": response["failure"] and cut(response["failure"], limit),
        "turns": [{**turn, "content": cut(turn["content"], limit)} for turn in turns],
    }


def cut_group(group: GroupExcerpt, limit: int = MAX_CHARACTERS) -> GroupExcerpt:
    return {
        **group,
        "input": cut(group["input"], limit),
        "truth": cut(group["truth"], limit),
        "responses": [cut_response(response, limit) for response in group["responses"]],
    }


def shorten(groups: Sequence[GroupExcerpt], size: int) -> list[GroupExcerpt]:
    """Cut the groups' texts until their JSON has at most `size` bytes, or as far as they go."""
    limit = MAX_CHARACTERS
    while True:
        shortened = [cut_group(group, limit) for group in groups]
        if limit <= MIN_CHARACTERS or len(as_json(shortened)) <= size:
            return shortened
        limit //= 2


def first_that_fit(groups: Sequence[GroupExcerpt], size: int) -> list[GroupExcerpt]:
    """Return as many of the first groups as have at most `size` bytes of JSON together."""
    taken = []
    for group in groups:
        size -= len(as_json(group)) + 1
        if size < 0:
            break
        taken.append(group)
    return taken
