"""Picks the steps and the groups that the page shows, from a run's dumps and its kept samples."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d.commands.report.dump_file import read_dump
from hybrid3d.commands.report.run import Run
from hybrid3d.monitor import excerpts
from hybrid3d.monitor.excerpts import STEP_BYTES, GroupExcerpt, StepExcerpt, as_json
from hybrid3d.monitor.images import within_bytes
from hybrid3d.monitor.kept_samples import Kind, kept_files
from hybrid3d.monitor.selection import spread

DUMP_KEYS: dict[Kind, str] = {"training": "rollout_data_dir", "validation": "validation_data_dir"}
VALIDATION_SHARE = 0.25  # of the budget, if there are training samples too
READ_PER_PAGE_BYTE = 200  # This bounds the time: 12 MB of samples come from 2.4 GB of dumps.


class Samples(NamedTuple):
    steps: list[dict[str, Any]]  # each a `StepExcerpt` with its `kind` and `step`
    steps_found: dict[Kind, int]  # how many steps have samples on disk


def pick_samples(run: Run, budget: int, wanted_steps: Sequence[int] = ()) -> Samples:
    """Return excerpts whose JSON has at most `budget` bytes.

    The last step and `wanted_steps` come first, and then evenly spaced ones.
    """
    training = _files(run, "training")
    validation = _files(run, "validation")
    share = int(VALIDATION_SHARE * budget) if training else budget
    steps = _pick_steps(validation, "validation", share, wanted_steps)
    steps += _pick_steps(training, "training", budget - len(as_json(steps)), wanted_steps)
    steps.sort(key=lambda each: (each["kind"], -each["step"]))
    return Samples(steps, {"training": len(training), "validation": len(validation)})


def pick_thumbnails(run: Run, steps: Sequence[dict[str, Any]], budget: int) -> dict[str, str]:
    """Return up to `budget` bytes of the thumbnails that the run has kept for these steps.

    The last step's come first, and then those of evenly spaced ones.
    """
    files = {kind: kept_files(run.folder, kind) for kind in DUMP_KEYS}
    steps = sorted(steps, key=lambda each: each["step"])
    picked: dict[str, str] = {}
    for place in dict.fromkeys([len(steps) - 1, *spread(len(steps))]) if steps else []:
        shown = steps[place]
        kept = _kept_thumbnails(files[shown["kind"]].get(shown["step"]))
        new = {name: data for name, data in kept.items() if name not in picked}
        fitting = within_bytes(new, shown["groups"], budget) if new else {}
        budget -= sum(map(len, fitting.values()))
        picked |= fitting
    return picked


def _kept_thumbnails(path: Path | None) -> dict[str, str]:
    try:
        return json.loads(path.read_bytes()).get("thumbnails", {}) if path else {}
    except (OSError, ValueError):  # The run may have just thinned its samples out.
        return {}


def _files(run: Run, kind: Kind) -> dict[int, Path]:
    """Return each step's dump, or else its kept samples. Later steps' are an earlier run's."""
    files = kept_files(run.folder, kind)
    if folder := run.dumps(DUMP_KEYS[kind]):
        files |= {int(path.stem): path for path in folder.glob("*.jsonl") if path.stem.isdecimal()}
    return {step: path for step, path in files.items() if step <= run.last_step}


def _pick_steps(
    files: dict[int, Path], kind: Kind, budget: int, wanted_steps: Sequence[int]
) -> list[dict[str, Any]]:
    if not files:
        return []
    steps = sorted(files)
    nearest = [min(steps, key=lambda step: abs(step - wanted)) for wanted in wanted_steps]
    order = dict.fromkeys([steps[-1], *nearest, *(steps[place] for place in spread(len(steps)))])
    bytes_to_read = READ_PER_PAGE_BYTE * budget
    picked: list[dict[str, Any]] = []
    for done, step in enumerate(order):
        try:
            bytes_to_read -= files[step].stat().st_size
            excerpt = _read_step(files[step], budget // (len(order) - done), budget)
        except (OSError, ValueError):  # The run may have just thinned its samples out.
            continue
        shown = {"kind": kind, "step": step, **excerpt}
        size = len(as_json(shown)) + 1
        if size > budget and not picked:  # Some of the last step is better than nothing.
            excess = size - budget
            room = len(as_json(excerpt["groups"])) - excess - 1
            shown["groups"] = excerpts.first_that_fit(excerpt["groups"], room)
            return [shown] if shown["groups"] else []
        if size > budget:
            break
        if excerpt["groups"]:
            picked.append(shown)
            budget -= size
        if bytes_to_read < 0 and done > len(nearest):
            break
    return picked


def _read_step(path: Path, share: int, budget: int) -> StepExcerpt:
    if path.suffix == ".json":
        kept: StepExcerpt = json.loads(path.read_bytes())
        kept.pop("thumbnails", None)  # They have a budget of their own.
        return _fill(kept, kept["groups"], share, budget)
    with path.open("rb", buffering=2**20) as file:
        counts, groups = read_dump(file)
        return _fill(counts, groups, share, budget)


def _fill(
    counts: StepExcerpt, groups: Iterable[GroupExcerpt], share: int, budget: int
) -> StepExcerpt:
    """Take all notable groups, even beyond the step's `share` of bytes, and others within it."""
    notable = []
    others = []
    excerpt: StepExcerpt = {**counts, "groups": []}
    overhead = len(as_json({"kind": "validation", "step": 10**9, **excerpt}))
    room = share - overhead
    for group in groups:
        room -= len(as_json(group)) + 1
        if group["why"]:
            notable.append(group)
        elif room >= 0:
            others.append(group)
        else:
            break
    size = min(max(share, STEP_BYTES), budget) - overhead
    excerpt["groups"] = excerpts.shorten(notable, size) + others
    return excerpt
