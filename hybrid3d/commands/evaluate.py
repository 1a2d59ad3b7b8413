"""`hybrid3d eval`: scores a model or a checkpoint on validation files, with vLLM alone."""

import json
import os
import sys
import tempfile
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TextIO

from hybrid3d import display
from hybrid3d.config import Config, load_config
from hybrid3d.config.copies import with_given
from hybrid3d.config.programs import evaluation
from hybrid3d.errors import InputError, RunError, StepError
from hybrid3d.job.job import Job, resolve
from hybrid3d.job.roles import Reader, read_model
from hybrid3d.monitor.advice import UNREAD_CALLS
from hybrid3d.parallel_state.cluster import Cluster, local_card
from hybrid3d.parallel_state.devices import hide_gpus_if_asked
from hybrid3d.parallel_state.environment import Place
from hybrid3d.planner.generation import plan_for_generation
from hybrid3d.runs.folder import JOB, latest_in, make_writable, root
from hybrid3d.startup.rank import run_rank
from hybrid3d.terminal import guard_console, print_error, printable

if TYPE_CHECKING:
    from hybrid3d.parallel_state.world import World


def find_checkpoint(folder: Path) -> Path:
    """Return a `global_step_N` folder as it is, or the latest one in a run's folder."""
    folder = folder.expanduser().absolute()
    found = latest_in(folder)
    if not (found / "checkpoint.json").is_file():
        raise InputError(f"--checkpoint: {folder} is no global_step_N folder, and holds none")
    return found


def load(arguments: Sequence[str], checkpoint: Path | None, notices: list[str]) -> Config:
    """Load the config for `hybrid3d eval`, so that it never writes to a training run's folder.

    Keys that do not affect validation go back to their defaults.
    """
    config = load_config(arguments, notices, evaluation(checkpoint))
    if not config.data.val_files:
        raise InputError("`hybrid3d eval` needs data.val_files")
    trainer = config.trainer
    runs = [root(trainer), *([checkpoint.parent] if checkpoint else [])]
    if dumps := trainer.validation_data_dir:
        path = Path(dumps).expanduser().resolve()
        if any(
            path.is_relative_to(run.resolve()) and (run / "config.yaml").exists() for run in runs
        ):
            notices.append("no effect (it is in the run's folder): trainer.validation_data_dir")
            dumps = None
    # Only a fault is ever recorded there, for the restart that follows it.
    name = f"hybrid3d-eval-{os.environ.get(JOB) or uuid.uuid4().hex}"
    folder = str(Path(tempfile.gettempdir(), name))
    folders = {"trainer.default_local_dir": folder, "trainer.validation_data_dir": dumps}
    return with_given(config, folders)


def plan(config: Config, place: Place, notices: list[str], read: Reader = read_model) -> Job:
    """Build the evaluation's `Job`. On GPUs, an unset rollout TP size is chosen to fit memory."""
    hide_gpus_if_asked(config.trainer.device)
    if not (card := local_card(place.local_size)):
        return resolve(config, place.size, read)
    return plan_for_generation(config, Cluster(card, place.size, place.local_size), notices, read)


def evaluate(checkpoint: Path | None, as_json: bool, out: TextIO, job: Job, world: "World") -> None:
    """Validate once, and print the metrics to `out` on rank 0.

    A reward that fails ends the command only afterwards, so that no response is lost.
    """
    from hybrid3d.monitor.validation import validation_metrics, validation_problem
    from hybrid3d.session import Session

    if dumps := job.config.trainer.validation_data_dir:
        world.broadcast_from_rank0(lambda: make_writable("validation_data_dir", dumps))
    with Session.for_generation(job, world, checkpoint) as session:
        responses = session.held_out_responses()
    metrics = validation_metrics(responses, job.config.rollout.val_kwargs.n)
    if world.rank == 0 and UNREAD_CALLS.holds(metrics):
        print_error(f"notice: {UNREAD_CALLS.text}")
    world.broadcast_from_rank0(lambda: _print_metrics(metrics, as_json, out))
    if problem := validation_problem(responses, job.config.reward, job.config.rollout.agent):
        raise RunError(f"{problem}\nThe responses are in {dumps}" if dumps else problem)


def _print_metrics(metrics: dict[str, float], as_json: bool, out: TextIO) -> None:
    from hybrid3d.monitor.dumps import without_nan

    metrics = dict(sorted(metrics.items(), key=lambda item: "val-aux/" in item[0]))
    width = max(map(len, metrics), default=0)
    table = "\n".join(printable(f"{name:<{width}}  {value:.4f}") for name, value in metrics.items())
    display.stop()  # `out` may be the terminal that has the bars.
    try:
        print(json.dumps(without_nan(metrics)) if as_json else table, file=out, flush=True)
    except OSError as error:
        raise StepError(f"cannot print the metrics: {error.strerror}") from error


def main(arguments: Sequence[str], checkpoint: Path | None, as_json: bool) -> NoReturn:
    """Run one rank of `hybrid3d eval`, and exit. Only the metrics go to standard output."""
    guard_console()
    out = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    run_rank(
        partial(evaluate, checkpoint, as_json, out),
        partial(load, arguments, checkpoint),
        plan,
    )
