"""Write metrics to TensorBoard and WandB, and phase timings to a Chrome trace."""

import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d.config import Config
from hybrid3d.errors import InputError

SAMPLES = "val/generations"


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

        if not (path := folder / "wandb/id").exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
        self._run = wandb.init(
            project=config.trainer.project_name,
            name=config.trainer.experiment_name,
            id=path.read_text(),
            resume="allow",
            dir=folder,
            config=config.model_dump(mode="json"),
        )
        # WandB drops steps that it has seen, and a resumed run repeats some.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def log_samples(self, step: int, answers: list[Answer]) -> None:
        import wandb

        rows = [[str(each.question), each.text, each.score] for each in answers]
        self._run.log({"step": step, SAMPLES: wandb.Table(["input", "output", "score"], rows)})

    def close(self) -> None:
        self._run.finish()


BOARDS: dict[str, type[TensorBoard | WandB]] = {"tensorboard": TensorBoard, "wandb": WandB}
