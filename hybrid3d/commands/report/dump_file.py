"""Reads a step's dump: an outline of every group, and the texts of only those that are shown."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, BinaryIO

import msgspec

from hybrid3d.monitor import excerpts
from hybrid3d.monitor.excerpts import GroupExcerpt, Response, StepExcerpt, as_text, finite
from hybrid3d.monitor.selection import Outline, in_reading_order

NO_COMPONENTS = {"score", "advantage", "segment", "step", "row", "num_turns", "uid", "gts"}

Record = dict[str, Any]


class Line(msgspec.Struct):
    """The fields that outline a response. msgspec skips the others, which are most of a dump."""

    uid: Any = None
    data_source: Any = "unknown"
    score: Any = None
    episode: Any = None
    segment: Any = None
    failure: Any = None
    reward_error: Any = None
    timed_out: Any = None
    response_ids: msgspec.Raw = msgspec.Raw(b"[]")
    offset: Any = 0  # of the line in its file; it is set after decoding

    @property
    def tokens(self) -> int:
        return bytes(self.response_ids).count(b",") + 1


_decode_line = msgspec.json.Decoder(Line).decode


def read_dump(file: BinaryIO) -> tuple[StepExcerpt, Iterator[GroupExcerpt]]:
    """Return a dump's counts, and its groups in reading order, which are read when asked for."""
    offsets = []
    outlines = []
    total_responses = 0
    for _, members in groupby(_lines(file), _group_key):
        lines = list(members)
        offsets.append([line.offset for line in lines])
        outlines.append(_outline(lines))
        total_responses += sum(not (line.episode and line.segment) for line in lines)
    groups = (_group(file, offsets[index], why) for index, why in in_reading_order(outlines))
    return excerpts.step_excerpt(outlines, total_responses, []), groups


def _group_key(line: Line) -> Any:
    return line.offset if line.uid is None else line.uid


def _lines(file: BinaryIO) -> Iterator[Line]:
    offset = 0
    for text in file:
        if (line := _parse(text)) is not None:
            line.offset = offset
            yield line
        offset += len(text)


def _parse(text: bytes) -> Line | None:
    """Return None for a damaged line, such as the last one of a dump that is being written."""
    with suppress(ValueError, msgspec.DecodeError):
        return _decode_line(text)
    try:  # Python's JSON also allows NaN and lone surrogates.
        record = json.loads(text)
    except ValueError:
        return None
    if not isinstance(record, dict):
        return None
    fields = {name: record[name] for name in Line.__struct_fields__ if name in record}
    fields["response_ids"] = msgspec.Raw(json.dumps(record.get("response_ids")))
    return Line(**fields)


def _outline(lines: list[Line]) -> Outline:
    tokens: dict[Any, int] = defaultdict(int)
    for line in lines:
        tokens[str(line.episode or line.offset)] += line.tokens
    scores = [line.score for line in lines if finite(line.score) is not None]
    stands_in = any(line.failure or line.reward_error or line.timed_out for line in lines)
    return Outline(
        source=as_text(lines[0].data_source),
        scores=scores,
        longest=max(tokens.values()),
        failed=stands_in or len(scores) < len(lines),
    )


def _group(file: BinaryIO, offsets: list[int], why: list[str]) -> GroupExcerpt:
    responses: list[list[Record]] = []  # An episode has a line for each of its segments.
    for offset in offsets:
        file.seek(offset)
        record = json.loads(file.readline())
        if responses and record.get("episode") and record.get("segment"):
            responses[-1].append(record)
        else:
            responses.append([record])
    first = responses[0][0]
    group = GroupExcerpt(
        source=excerpts.source_name(first.get("data_source", "unknown")),
        why=why,
        input=as_text(first.get("input", "")),
        truth=as_text(first.get("gts")),
        responses=[_response(segments) for segments in responses],
    )
    return excerpts.cut_group(group)


def _response(segments: list[Record]) -> Response:
    first, *later = segments
    turns = _turns(first)
    for segment in later:
        turns.append({"role": "history", "content": as_text(segment.get("input", ""))})
        turns += _turns(segment)
    failure = first.get("failure") or first.get("reward_error")
    others = {name: value for name, value in first.items() if name not in NO_COMPONENTS}
    return Response(
        score=finite(first.get("score")),
        advantage=finite(first.get("advantage")),
        tokens=sum(len(segment.get("response_ids") or ()) for segment in segments),
        finish_reason=segments[-1].get("finish_reason"),
        failure=as_text(failure) if failure else None,
        components=excerpts.components_of(others),
        turns=excerpts.numbered(turns),
    )


def _turns(record: Record) -> list[dict[str, str]]:
    turns = record.get("turns")  # Without agents, this may be a key of the user's reward.
    if turns and isinstance(turns, list) and "segment" in record:
        return turns
    return [{"role": "assistant", "content": as_text(record.get("output") or "")}]
