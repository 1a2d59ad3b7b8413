"""Find a run's best checkpoint, comparing only scores that were measured in the same way.

A run's scoring is a checksum of all that a validation score depends on besides the weights. It
changes when the run is resumed with another reward, other held-out rows or another template.
"""

import json
from pathlib import Path
from typing import NamedTuple

from hybrid3d.errors import InputError
from hybrid3d.runs.folder import SCORINGS, checkpoints, held_out_score, read_metrics, read_record


class Validation(NamedTuple):
    step: int
    score: float  # Higher is better, so a loss is negated.
    scoring: int | None  # This is None if the run did not record it.


def note_scoring(folder: Path, step: int, scoring: int, changed: bool) -> None:
    """Record the scoring under which a step has been validated.

    If the run has recorded none yet, its earlier validations get this one, unless it has `changed`.
    """
    scorings = read_scorings(folder)
    if not scorings and not changed:
        scorings = {str(each.step): scoring for each in _validations(folder)}
    scorings[str(step)] = scoring
    scratch = folder / f"{SCORINGS}.new"
    scratch.write_text(json.dumps(scorings))
    scratch.replace(folder / SCORINGS)


def read_scorings(folder: Path) -> dict[str, int]:
    return read_record(folder / SCORINGS)


def _validations(folder: Path) -> list[Validation]:
    scorings = read_scorings(folder)
    return [
        Validation(row["step"], score, scorings.get(str(row["step"])))
        for row in read_metrics(folder)
        if (score := held_out_score(row)) is not None
    ]


def best_of_each_scoring(folder: Path) -> dict[int | None, Validation]:
    """Return the best validated step that has a checkpoint, for each scoring that the run has had.

    The later step wins a tie.
    """
    saved = checkpoints(folder)
    ascending = sorted(_validations(folder), key=lambda each: (each.score, each.step))
    return {each.scoring: each for each in ascending if each.step in saved}


def best_validation(folder: Path) -> Validation | None:
    """Return the best step with a checkpoint, among those that were scored as the latest was."""
    if not (validations := _validations(folder)):
        return None
    return best_of_each_scoring(folder).get(validations[-1].scoring)


def best_checkpoint(folder: Path) -> Path:
    """Return the checkpoint that `--best` stands for, or raise an error that says why none does."""
    if not (saved := checkpoints(folder)):
        raise InputError(f"--best needs a run's folder, and {folder} holds no global_step_N")
    if not (best := best_validation(folder)):
        raise InputError(
            f"--best: no checkpoint in {folder} has a validation score under the run's latest "
            "settings, which needs data.val_files and trainer.test_freq; compare the checkpoints "
            "with `hybrid3d eval`, or leave out --best for the latest"
        )
    return saved[best.step]
