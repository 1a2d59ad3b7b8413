"""Compares runs: their names, their configs' differences, and their validation scores."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import fmean
from typing import Any

from hybrid3d.commands.report.run import Run
from hybrid3d.config.dump import config_for_loggers
from hybrid3d.monitor.excerpts import as_text
from hybrid3d.terminal import printable

Row = dict[str, Any]  # a table's row: its `name`, and `cells` with one for each run
History = dict[int, float | None]

HELD_OUT_SCORE = "val-core/*/mean@*"
MEAN = "mean over the sources"


def run_names(runs: Sequence[Run]) -> list[str]:
    """Name the runs by as few of their paths' last parts as tell them apart."""
    paths = [run.folder.resolve().parts for run in runs]
    for length in range(1, max(map(len, paths)) + 1):
        names = [printable(str(Path(*parts[-length:]))) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{name} ({number})" for number, name in enumerate(names, 1)]


def config_differences(runs: Sequence[Run]) -> list[Row]:
    """Return a row for each key whose value is not the same in all runs. It holds no secret."""
    configs = [dict(_leaves(config_for_loggers(run.config))) for run in runs]
    rows = []
    for key in dict.fromkeys(key for config in configs for key in config):
        cells = [config.get(key, "not set") for config in configs]
        if len(set(cells)) > 1:
            rows.append({"name": key, "cells": cells})
    return rows


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", as_text(value)


def validation_scores(runs: Sequence[Run]) -> list[Row]:
    """Return a row for each held-out metric, with each run's best and last value."""
    histories = [_held_out_histories(run) for run in runs]
    names = dict.fromkeys(name for each in histories for name in each)
    return [
        {
            "name": printable(name),
            "cells": [_best_and_last(name, each.get(name)) for each in histories],
        }
        for name in sorted(names, key=lambda name: name != MEAN)
    ]


def _held_out_histories(run: Run) -> dict[str, History]:
    scores = [name for name in run.names("val-core/") if fnmatchcase(name, HELD_OUT_SCORE)]
    histories = {name: run.history(name) for name in scores}
    if len(histories) > 1:
        histories[MEAN] = _mean(list(histories.values()))
    return histories | {
        name: history for name in ("val/loss", "val/accuracy") if (history := run.history(name))
    }


def _mean(histories: list[History]) -> History:
    means: History = {}
    for step in sorted({step for history in histories for step in history}):
        values = [history[step] for history in histories if step in history]
        numbers = [value for value in values if value is not None]
        means[step] = fmean(numbers) if len(numbers) == len(values) else None
    return means


def _best_and_last(name: str, history: History | None) -> dict[str, Any] | None:
    if not history:
        return None
    finite = {step: value for step, value in history.items() if value is not None}
    choose = min if name == "val/loss" else max
    last = max(history)
    best = choose(finite, key=finite.__getitem__, default=last)
    return {
        "best": {"step": best, "value": history[best]},
        "last": {"step": last, "value": history[last]},
    }
