"""Picks whole groups of responses from a run's dumps, without reading all of those."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

MAX_STEPS, MAX_GROUP_LINES, MAX_CHARACTERS = 100, 64, 12_000
GROUPS_PER_STEP = 64
FIELDS = "score", "advantage", "finish_reason", "failure", "segment"
NO_COMPONENTS = {*FIELDS, "step", "row", "num_turns"}

Group = dict[str, Any]


def pick_groups(folder: Path, kind: str, budget: int, last_step: int) -> list[Group]:
    """Return groups from evenly spaced steps, whose JSON has at most `budget` bytes.

    Dumps after `last_step` are an earlier run's.
    """
    steps = sorted(int(path.stem) for path in folder.glob("*.jsonl") if path.stem.isdecimal())
    steps = [step for step in steps if step <= last_step]
    places = np.linspace(len(steps) - 1, 0, min(len(steps), MAX_STEPS)).round().astype(int)
    groups, spent = list[Group](), 0
    for done, step in enumerate((steps[place] for place in places), 1):
        allowed = budget * done // len(places)  # A step may use what earlier ones have left.
        with suppress(OSError), (folder / f"{step}.jsonl").open("rb") as file:
            for lines in _spread_groups(file):
                group = _shown(lines) | {"step": step, "kind": kind}
                if spent + (size := len(as_json(group)) + 2) > (allowed if groups else budget):
                    break
                groups.append(group)
                spent += size
    return groups


def as_json(value: Any) -> str:
    """Write ASCII JSON that can stand inside an HTML script element, whatever text it holds."""
    return json.dumps(value, allow_nan=False).replace("<", "\\u003c")


def _records(file: BinaryIO) -> Iterator[dict[str, Any]]:
    for line in file:
        with suppress(ValueError):  # The first line after a seek is a part, and so may the last be.
            if isinstance(record := json.loads(line, parse_constant=lambda _: None), dict):
                yield record


def _spread_groups(file: BinaryIO) -> Iterator[list[dict[str, Any]]]:
    """Yield the lines of groups from all over a dump, in an order that is spread at any point."""
    size, seen, bits = file.seek(0, 2), set(), GROUPS_PER_STEP.bit_length() - 1
    for index in range(GROUPS_PER_STEP):
        place = int(f"{index:0{bits}b}"[::-1], 2)  # Reversing the bits gives 0, 1/2, 1/4, 3/4, ...
        file.seek(size * place // GROUPS_PER_STEP)
        runs = groupby(_records(file), lambda record: str(record.get("uid")))
        # After a seek, the first group may lack its start.
        for uid, lines in islice(runs, bool(place), 1 + bool(place)):
            if uid not in seen:
                seen.add(uid)
                yield list(islice(lines, MAX_GROUP_LINES))


def _cut(value: Any) -> str:
    text, half = value if isinstance(value, str) else json.dumps(value), MAX_CHARACTERS // 2
    if len(text) <= MAX_CHARACTERS:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"


def _shown(lines: list[dict[str, Any]]) -> Group:
    first = lines[0]
    return {
        "source": _cut(first.get("data_source", "unknown")),
        "input": _cut(first.get("input", "")),
        "truth": _cut(first.get("gts")),
        "responses": [_response(line) for line in lines],
    }


def _response(line: dict[str, Any]) -> dict[str, Any]:
    turns = line.get("turns")  # Without agents, this may be a key of the user's reward.
    if not (turns and isinstance(turns, list) and "segment" in line):
        turns = [{"role": "assistant", "content": line.get("output") or ""}]
    numbers = {
        k: v for k, v in line.items() if isinstance(v, int | float) and k not in NO_COMPONENTS
    }
    return {name: line.get(name) for name in FIELDS} | {
        "tokens": len(line.get("response_ids") or ()),
        "components": numbers,
        "turns": [[turn["role"], _cut(turn["content"])] for turn in turns],
    }
