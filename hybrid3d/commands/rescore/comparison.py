"""Compares responses' dumped scores with their new ones, in memory that does not grow with them."""

import heapq
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hybrid3d.batch.trajectory import numbers

SHOWN_CHARACTERS = 400  # of an example's prompt and of its response, from their ends


class Change(NamedTuple):
    """A response with its old score and its new one."""

    where: str
    record: Mapping[str, Any]  # its line in the dump
    before: float
    after: float
    logged: Mapping[str, Any]  # the new reward's other keys

    @property
    def size(self) -> float:
        """How far the score has moved. Gaining or losing a score counts as the most."""
        if math.isfinite(self.before) and math.isfinite(self.after):
            return abs(self.after - self.before)
        return math.inf if math.isfinite(self.before) or math.isfinite(self.after) else 0.0


@dataclass
class Mean:
    total: float = 0.0
    count: int = 0

    def add(self, value: Any) -> None:
        if isinstance(value, int | float) and math.isfinite(value):
            self.total += value
            self.count += 1

    def __str__(self) -> str:
        return f"{self.total / self.count:.4g}" if self.count else "none"


@dataclass
class BeforeAndAfter:
    before: Mean = field(default_factory=Mean)
    after: Mean = field(default_factory=Mean)

    def add(self, before: Any, after: Any) -> None:
        self.before.add(before)
        self.after.add(after)

    def __str__(self) -> str:
        return f"{self.before} -> {self.after}"


class Tally:
    """Counts what has changed in one data source."""

    def __init__(self) -> None:
        self.responses = 0
        self.changed = 0
        self.groups = 0
        self.reordered = 0
        self.means: dict[str, BeforeAndAfter] = defaultdict(BeforeAndAfter)

    def add_group(self, group: Sequence[Change]) -> None:
        for change in group:
            self.responses += 1
            self.changed += change.size > 0
            self.means["score"].add(change.before, change.after)
        if len(group) > 1:
            before = _ranks([change.before for change in group])
            after = _ranks([change.after for change in group])
            self.groups += 1
            self.reordered += before != after
            self.means["equal groups"].add(_is_equal(before), _is_equal(after))
        for change in group:
            for key, value in numbers(change.logged).items():
                old = change.record.get(f"reward/{key}", change.record.get(key))
                self.means[key].add(old, value)

    def lines(self) -> Iterator[str]:
        yield f"{self.changed:,} of {self.responses:,} scores changed"
        if self.groups:
            yield f"{self.reordered:,} of {self.groups:,} groups are ranked differently"
        for name, means in self.means.items():
            yield f"{name}: {means}"


def _ranks(scores: Sequence[float]) -> list[int | None]:
    places = {x: rank for rank, x in enumerate(sorted(set(filter(math.isfinite, scores))))}
    return [places.get(score) for score in scores]


def _is_equal(ranks: Sequence[int | None]) -> bool | None:
    scored = [rank for rank in ranks if rank is not None]
    return max(scored) == 0 if len(scored) > 1 else None


class Comparison:
    """Keeps a tally for each kind of dump and data source, and the largest changes."""

    def __init__(self, examples: int) -> None:
        self._tallies: dict[str, Tally] = defaultdict(Tally)
        self._examples = examples
        self._largest: list[Change] = []
        self.left_out = 0  # episodes that cannot be scored
        self.scored_themselves = 0

    def add_group(self, kind: str, group: Sequence[Change]) -> None:
        self._tallies[f"{kind}, {group[0].record['data_source']}"].add_group(group)
        # One example from a group is enough, and leaves room for other prompts.
        if (largest := max(group, key=_size)).size:
            self._largest = heapq.nlargest(self._examples, [*self._largest, largest], _size)

    def lines(self) -> Iterator[str]:
        for title, tally in self._tallies.items():
            yield title
            yield from (f"  {line}" for line in tally.lines())
        for change in self._largest:
            yield ""
            yield from _example(change)
        if self.left_out:
            yield ""
            yield f"{self.left_out:,} episodes are left out: they failed, or lack reward_inputs"
        changed = sum(tally.changed for tally in self._tallies.values())
        responses = sum(tally.responses for tally in self._tallies.values())
        yield ""
        yield f"In all, {changed:,} of {responses:,} scores changed."
        if self.scored_themselves:
            yield (
                f"{self.scored_themselves:,} of them were NOT rescored: an environment or an agent "
                "gave those, and rescore plays no episode again."
            )


def _size(change: Change) -> float:
    return change.size


def _example(change: Change) -> Iterator[str]:
    yield f"{change.before:.4g} -> {change.after:.4g}  {change.where}"
    parts = ", ".join(f"{key} {value:.4g}" for key, value in numbers(change.logged).items())
    texts = {
        "prompt": change.record.get("input"),
        "response": change.record.get("output"),
        "truth": change.record.get("gts"),
        "now": change.logged.get("reward_error") or parts or None,
    }
    for title, value in texts.items():
        if value is None:
            continue
        text = str(value).strip()
        if len(text) > SHOWN_CHARACTERS:
            text = f"...{text[-SHOWN_CHARACTERS:]}"
        yield f"  {title:<10}{textwrap.indent(text, ' ' * 12).lstrip(' ')}"
