"""Manage a run's output folder: find where to resume, and move old output aside."""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from hybrid3d.config.schema import Trainer
from hybrid3d.errors import InputError

JOB = "HYBRID3D_JOB"  # This variable has the same value in all restarts of one job.
JOB_FILE = ".job"
METRICS = "metrics.jsonl"
CONFIG = "config.yaml"  # The run's folder has one, and so has each checkpoint.
SCORINGS = ".scorings.json"  # This says how each validation in the metrics was scored.
KEPT_SAMPLES = "kept_samples"  # Its files are named STEP.KIND.json.
SUMMARY = "checkpoint.json"
PRUNED = "PRUNED"  # This marks a global_step_N folder in which only others' files are left.
LOGS = METRICS, SCORINGS, CONFIG, "tensorboard", "timeline.json", "wandb", "mlflow", "swanlab"


def root(trainer: Trainer) -> Path:
    return Path(trainer.default_local_dir).expanduser()


def step_of(path: Path) -> int | None:
    """Return the N of a path that is named global_step_N, or else None."""
    found = re.fullmatch(r"global_step_(\d+)", path.name)
    return int(found[1]) if found else None


def _step_folders(folder: Path) -> dict[int, Path]:
    steps = ((step_of(path), path) for path in folder.glob("global_step_*"))
    return dict(sorted((step, path) for step, path in steps if step is not None))


def checkpoints(folder: Path) -> dict[int, Path]:
    """Return the folder's complete checkpoints by step, in ascending order."""
    found = _step_folders(folder)
    return {step: path for step, path in found.items() if not os.path.exists(path / PRUNED)}


def latest_in(folder: Path) -> Path:
    """Return the latest checkpoint in a run's folder, and any other folder as it is."""
    return [folder, *checkpoints(folder).values()][-1]


def unused(path: Path) -> Path:
    """Return the first of NAME.1, NAME.2, ... that does not exist. The suffix is kept."""
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    return next(name for name in names if not name.exists())


def _job(env: Mapping[str, str] = os.environ) -> str:
    return env.get(JOB) or env.get("TORCHELASTIC_RUN_ID") or env.get("SLURM_JOB_ID") or ""


def is_restart(trainer: Trainer, env: Mapping[str, str] = os.environ) -> bool:
    """Return whether this is a restart of the job that last trained in the output folder.

    A restart resumes from the latest checkpoint there, whatever `trainer.resume_mode` says.
    """
    counts = "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"
    again = JOB in env or any(env.get(name, "0") != "0" for name in counts)
    with suppress(OSError):
        return again and (root(trainer) / JOB_FILE).read_text() == _job(env)
    return False


def starting_checkpoint(trainer: Trainer) -> Path | None:
    own = [*checkpoints(root(trainer)).values()]
    if own and (trainer.resume_mode == "auto" or is_restart(trainer)):
        return own[-1]
    if trainer.resume_mode != "resume_path":
        return None
    if not trainer.resume_from_path:
        raise InputError("trainer.resume_mode=resume_path needs trainer.resume_from_path")
    return Path(trainer.resume_from_path).expanduser()


def make_writable(key: str, name: str) -> None:
    """Make the folder that `trainer.KEY` names, and refuse one that cannot be written to."""
    try:
        Path(name).expanduser().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"trainer.{key}: cannot make {name}: {error.strerror}") from error
    if not os.access(Path(name).expanduser(), os.W_OK):
        raise InputError(f"trainer.{key}: {name} is not writable")


def check_writable(trainer: Trainer) -> None:
    for key in "default_local_dir", "rollout_data_dir", "validation_data_dir":
        if (name := getattr(trainer, key)) is not None:
            make_writable(key, name)
    dumps = trainer.rollout_data_dir, trainer.validation_data_dir
    if all(dumps) and len({Path(str(name)).expanduser().resolve() for name in dumps}) == 1:
        raise InputError("trainer.rollout_data_dir and validation_data_dir must be two folders")


def dump_folder(run: Path, trainer: Trainer, key: str) -> Path | None:
    """Return the folder that `trainer.KEY` names, even if the run has been moved since."""
    if not (name := getattr(trainer, key)):
        return None
    path, home = (Path(each).expanduser() for each in (name, trainer.default_local_dir))
    here, places = run.resolve(), [path]
    for old, new in zip([home, *home.parents], [here, *here.parents], strict=False):
        if path.is_relative_to(old):
            places.insert(-1, new / path.relative_to(old))
        if old.name != new.name:
            break
    return next((place for place in places if place.is_dir()), None)


def holds_a_run(folder: Path) -> bool:
    """Say whether training has written to this folder, or is under way in it."""
    if checkpoints(folder) or any("timing_s/step" in row for row in read_metrics(folder)):
        return True
    try:
        lock(folder.resolve())
    except InputError:
        return True
    return False


def new_validation_folder(folder: Path) -> Path:
    """Make `validation.N` inside a run's folder, for output that must not touch the run's."""
    (path := unused(folder / "validation")).mkdir()
    return path


@cache  # A folder is locked once, and stays locked until the process ends.
def lock(folder: Path) -> int:
    descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"trainer.default_local_dir: another run is using {folder}") from None
    except OSError:  # Some cluster file systems have no locks.
        pass
    return descriptor


def make_way(trainer: Trainer, start: Path | None, step: int, rescores: bool) -> Path | None:
    """Move other runs' checkpoints and logs, and those after `step`, to an `earlier.N` folder.

    `start` is the checkpoint that this run resumes from, if any, and `step` is its step. With
    `rescores`, that step is about to be validated in a new way, so its old scores are moved too.
    Return the new folder, or None if nothing was moved.
    """
    folder, aside = root(trainer), unused(root(trainer) / "earlier")
    same_run = start is not None and _is_in(folder, start)
    moved = [path for at, path in _step_folders(folder).items() if at > step or not same_run]
    logs = [*LOGS, KEPT_SAMPLES]
    moved += [folder / name for name in logs if not same_run and (folder / name).exists()]
    for path in moved:
        aside.mkdir(exist_ok=True)
        path.rename(aside / path.name)
    if same_run:
        _cut_metrics(folder, step, rescores, aside)
        _cut_kept_samples(folder, step, rescores, aside)
    for path in folder.glob(".global_step_*"):
        if path.suffix in (".partial", ".old"):  # An interrupted save or removal left these.
            remove(path)
    (folder / JOB_FILE).write_text(_job())
    return aside if aside.exists() else None


def _cut_metrics(folder: Path, step: int, rescores: bool, aside: Path) -> None:
    rows = read_metrics(folder)
    kept = [row for row in rows if row["step"] <= step]
    if rescores and kept and kept[-1]["step"] == step:
        kept[-1] = {k: v for k, v in kept[-1].items() if not k.startswith(("val-", "val/"))}
    if kept != rows:
        aside.mkdir(exist_ok=True)
        shutil.copyfile(folder / METRICS, aside / METRICS)
    (folder / ".metrics").write_text("".join(json.dumps(row) + "\n" for row in kept))
    (folder / ".metrics").replace(folder / METRICS)


def _cut_kept_samples(folder: Path, step: int, rescores: bool, aside: Path) -> None:
    for path in list((folder / KEPT_SAMPLES).glob("*.json")):
        number = path.name.partition(".")[0]
        is_later = number.isdecimal() and int(number) > step
        if is_later or (rescores and path.name == f"{step}.validation.json"):
            (aside / KEPT_SAMPLES).mkdir(parents=True, exist_ok=True)
            path.rename(aside / KEPT_SAMPLES / path.name)


def _is_in(folder: Path, checkpoint: Path) -> bool:
    return checkpoint.absolute().parent.resolve() == folder.resolve()


def keep_config_of(checkpoint: Path, folder: Path) -> None:
    """Copy a run's config.yaml to config.N.yaml, if this checkpoint of it has no config."""
    path = folder / CONFIG
    if _is_in(folder, checkpoint) and path.is_file() and not (checkpoint / CONFIG).exists():
        shutil.copyfile(path, unused(path))


def remove(path: Path) -> None:
    """Remove a file or a whole folder. Of a symlink, only the link is removed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    rows = []
    if (folder / METRICS).is_file():
        for line in (folder / METRICS).read_bytes().splitlines():
            with suppress(ValueError):  # A crash may have truncated a line.
                rows.append(json.loads(line))
    return rows


def read_record(path: Path) -> dict[str, Any]:
    """Return a JSON file that a run has written, or nothing if it is missing or damaged."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}


def is_held_out_mean(name: str) -> bool:
    """Tell whether a metric is the mean of a data source's main held-out figure."""
    return name.startswith("val-core/") and "/mean@" in name


def held_out_score(row: Mapping[str, Any]) -> float | None:
    if row.get("val/loss") is not None:
        return -row["val/loss"]
    scores = [v for k, v in row.items() if is_held_out_mean(k)]
    return fmean(scores) if scores and None not in scores else None
