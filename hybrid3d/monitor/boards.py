"""Write metrics to TensorBoard, WandB, MLflow and SwanLab, and phase timings to a Chrome trace."""

import json
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d.config import Config
from hybrid3d.config.dump import arguments_for_loggers, config_for_loggers
from hybrid3d.errors import InputError

SAMPLES, SAMPLE_COLUMNS = "val/generations", ("input", "output", "score")


class Span(NamedTuple):
    phase: str
    start: float  # seconds since 1970
    seconds: float


class Answer(NamedTuple):
    """A validation response with its question and score."""

    question: Any
    score: float
    text: str


def extend_timeline(path: Path, spans_by_rank: Iterable[list[Span]]) -> None:
    """Append each rank's timed phases to a Chrome trace file, one event per line.

    The JSON array is never closed, which trace viewers accept.
    """
    with path.open("a") as file:
        if not file.tell():
            file.write("[\n")
        for rank, spans in enumerate(spans_by_rank):
            for phase, start, seconds in spans:
                times = {"ts": round(start * 1e6), "dur": round(seconds * 1e6)}
                event = {"name": phase, "ph": "X", "pid": rank, "tid": rank, **times}
                file.write(json.dumps(event) + ",\n")


def _cut_off_after(path: Path, step: int) -> set[str]:
    """Truncate an event file after `step`, and return the tags that it has for that step.

    TensorBoard's own marker for a restart is ignored by some of its readers.
    """
    from tensorboard.compat.proto.event_pb2 import Event

    content, at, tags = path.read_bytes(), 0, set[str]()
    # A record is its length (8 bytes), a checksum (4), the event, and another checksum (4).
    while (end := at + 16 + int.from_bytes(content[at : at + 8], "little")) <= len(content):
        if (event := Event.FromString(content[at + 12 : end - 4])).step > step:
            break
        tags.update(value.tag for value in event.summary.value if event.step == step)
        at = end
    os.truncate(path, at)
    return tags


class TensorBoard:
    """Logs metrics to TensorBoard, without duplicating any step's values after a resume."""

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        files = (folder / "tensorboard").glob("events.out.tfevents.*")
        self._present = {(step, tag) for path in files for tag in _cut_off_after(path, step)}
        self._writer = SummaryWriter(folder / "tensorboard")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if (step, name) not in self._present:
                self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def log_samples(self, step: int, answers: list[Answer]) -> None:
        """Add the responses as text. They are indented, so that it is not read as Markdown."""
        texts = (
            f"[question]\n{each.question}\n[score {each.score:g}]\n{each.text}" for each in answers
        )
        blocks = ("".join(f"    {line}\n" for line in text.splitlines()) for text in texts)
        if (step, f"{SAMPLES}/text_summary") not in self._present:
            self._writer.add_text(SAMPLES, "\n---\n\n".join(blocks), step)

    def close(self) -> None:
        self._writer.close()


def _rows(answers: list[Answer]) -> list[list[Any]]:
    return [[str(each.question), each.text, each.score] for each in answers]


def _new_id() -> str:
    return uuid.uuid4().hex[:21]  # SwanLab's ids have this length.


def _run_id(folder: Path, make: Callable[[], str]) -> str:
    """Return the id that a board knows this run by. `make` is called only at the first start."""
    if not (path := folder / "id").exists():
        folder.mkdir(exist_ok=True)
        path.write_text(make())
    return path.read_text()


def check_wandb() -> None:
    """Refuse a run that could not log in to WandB."""
    import wandb

    if wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
        return
    try:
        problem = "" if wandb.login(prompt=False) else "there is no API key"
    except wandb.Error as error:
        problem = str(error)
    if problem:
        raise InputError(
            f"trainer.logger has wandb, but {problem}; set WANDB_API_KEY, run `wandb login`, or "
            "set WANDB_MODE=offline"
        )


class WandB:
    """Logs metrics to WandB. A resumed run keeps its run id.

    WandB's own environment variables, such as WANDB_MODE, apply.
    """

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        import wandb

        sys.argv[1:] = arguments_for_loggers(sys.argv[1:])  # WandB records these.
        name = _run_id(folder / "wandb", lambda: os.environ.get("WANDB_RUN_ID") or _new_id())
        self._run = wandb.init(
            project=config.trainer.project_name,
            name=config.trainer.experiment_name,
            id=name,
            resume="allow",
            dir=folder,
            config=config_for_loggers(config),
        )
        # WandB drops steps that it has seen, and a resumed run repeats some.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def log_samples(self, step: int, answers: list[Answer]) -> None:
        import wandb

        self._run.log({"step": step, SAMPLES: wandb.Table([*SAMPLE_COLUMNS], _rows(answers))})

    def close(self) -> None:
        self._run.finish()


class MLflow:
    """Logs metrics to MLFLOW_TRACKING_URI, or else to a database in the run's folder."""

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        from mlflow import MlflowClient

        trainer, own = config.trainer, (folder / "mlflow").absolute()
        own.mkdir(exist_ok=True)
        server = os.environ.get("MLFLOW_TRACKING_URI")
        self._client = client = MlflowClient(server or f"sqlite:///{own / 'mlflow.db'}")

        def create_run() -> str:
            if found := client.get_experiment_by_name(trainer.project_name):
                experiment = found.experiment_id
            else:
                artifacts = None if server else own.as_uri()
                experiment = client.create_experiment(trainer.project_name, artifacts)
            return client.create_run(experiment, run_name=trainer.experiment_name).info.run_id

        self._id = _run_id(own, lambda: os.environ.get("MLFLOW_RUN_ID") or create_run())
        client.update_run(self._id, status="RUNNING")
        client.log_dict(self._id, config_for_loggers(config), "config.json")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Log the metrics, with the characters replaced that MLflow refuses in their names."""
        from mlflow.entities import Metric

        names = (
            re.sub(r"[^\w/. -]|/(?=[/.]|$)", "_", name.replace("@", "_at_")) for name in metrics
        )
        now, values = int(1e3 * time.time()), metrics.values()
        rows = [Metric(n[:250], float(x), now, step) for n, x in zip(names, values, strict=True)]
        self._client.log_batch(self._id, rows)

    def log_samples(self, step: int, answers: list[Answer]) -> None:
        table = {"columns": SAMPLE_COLUMNS, "data": _rows(answers)}
        self._client.log_dict(self._id, table, f"{SAMPLES}/{step}.json")

    def close(self) -> None:
        self._client.set_terminated(self._id)


class SwanLab:
    """Logs metrics to SwanLab. Its own variables, such as SWANLAB_MODE, apply."""

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        import swanlab

        # SwanLab records the command line, which it reads from /proc, with the rest of "runtime".
        settings = None
        if arguments_for_loggers(sys.orig_argv) != sys.orig_argv:
            settings = swanlab.Settings(probe=swanlab.Settings.Probe(runtime=False))
        self._run = swanlab.init(
            settings=settings,
            project=config.trainer.project_name,
            name=config.trainer.experiment_name,
            id=_run_id(folder / "swanlab", _new_id),
            resume="allow",
            log_dir=os.environ.get("SWANLAB_LOG_DIR") or str(folder / "swanlab"),
            config=config_for_loggers(config),
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=step)

    def log_samples(self, step: int, answers: list[Answer]) -> None:
        import swanlab

        texts = [swanlab.Text(f"{q}\n\n{text}", caption=f"score {x:g}") for q, x, text in answers]
        self._run.log({SAMPLES: texts}, step=step)

    def close(self) -> None:
        self._run.finish()


Board = TensorBoard | WandB | MLflow | SwanLab
BOARDS: dict[str, type[Board]] = {
    "tensorboard": TensorBoard,
    "wandb": WandB,
    "mlflow": MLflow,
    "swanlab": SwanLab,
}


def open_boards(config: Config, folder: Path, step: int) -> list[Board]:
    """Open the boards that `trainer.logger` names, of those whose packages are installed."""
    names = (name for name in BOARDS if name in config.trainer.logger and find_spec(name))
    return [BOARDS[name](config, folder, step) for name in names]
