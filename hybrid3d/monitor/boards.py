"""Where metrics and phases go beside metrics.jsonl: TensorBoard, WandB and the timeline."""

import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hybrid3d.config import Config


class Span(NamedTuple):
    phase: str
    start: float  # seconds since 1970
    seconds: float


def extend_timeline(path: Path, spans_by_rank: Iterable[list[Span]]) -> None:
    """Chrome's trace format, an event per line. Readers accept the array without its end."""
    with path.open("a") as file:
        if not file.tell():
            file.write("[\n")
        for rank, spans in enumerate(spans_by_rank):
            for phase, start, seconds in spans:
                times = {"ts": round(start * 1e6), "dur": round(seconds * 1e6)}
                event = {"name": phase, "ph": "X", "pid": rank, "tid": rank, **times}
                file.write(json.dumps(event) + ",\n")


class TensorBoard:
    def __init__(self, config: Config, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "tensorboard", purge_step=step + 1 if step else None)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WandB:
    """A resumed run goes on under the same id. WandB's own variables, such as WANDB_MODE, apply."""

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

    def close(self) -> None:
        self._run.finish()


BOARDS: dict[str, type[TensorBoard | WandB]] = {"tensorboard": TensorBoard, "wandb": WandB}
