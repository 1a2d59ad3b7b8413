"""Report a run's metrics to the console, metrics.jsonl, and boards such as TensorBoard."""

import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from hybrid3d import progress
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.config import Config
from hybrid3d.config.dump import dump_config, dump_config_with_literals
from hybrid3d.diagnosis.watch import Watch
from hybrid3d.masking import mask, mask_data
from hybrid3d.monitor.advice import Advice
from hybrid3d.monitor.boards import Answer, Span, extend_timeline, open_boards
from hybrid3d.monitor.console import tool_figures
from hybrid3d.monitor.dumps import without_nan
from hybrid3d.monitor.episodes import transcript
from hybrid3d.monitor.images import labelled_content
from hybrid3d.monitor.validation import count_unscored, validation_problem
from hybrid3d.parallel_state.world import World
from hybrid3d.runs.folder import METRICS, is_held_out_mean, read_metrics, root

log = logging.getLogger(__name__)

LINE = {
    "train/loss": "loss {:.4f}",
    "train/accuracy": "accuracy {:.3f}",
    "train/grad_norm": "grad {:.3g}",
    "distillation/abs_loss": "gap to the teacher {:.3f}",
    "critic/score/mean": "reward {:.3f}",
    "reward/zero_variance_groups": "equal groups {:.0%}",
    "response_length/mean": "length {:.1f}",
    "response/truncated_ratio": "cut off {:.0%}",
    "actor/entropy": "entropy {:.3f}",
    "actor/grad_norm": "grad {:.3g}",
    "critic/vf_explained_var": "explained {:.2f}",
    "rollout/logprob_diff_mean": "logprob gap {:.1e}",
    "perf/throughput": "{:,.0f} tokens/s/rank",
    "timing_s/step": "{:.1f} s",
}


def _write_config(path: Path, config: Config) -> None:
    """Write the config to resume from. If it has a literal secret, only its owner may read it."""
    text = dump_config_with_literals(config)
    path.touch()
    if text != dump_config(config):
        with suppress(OSError):  # Some file systems have no modes.
            path.chmod(0o600)
    path.write_text(text, "utf-8")


def _answer(trajectory: Trajectory, decode: Any) -> Answer:
    question = mask_data(labelled_content(trajectory.prompt_messages[-1]))
    return Answer(question, trajectory.score, mask(transcript(trajectory, decode)))


class Report:
    """Writes a run's logs on rank 0. `step` is the number of steps finished at its start."""

    def __init__(self, config: Config, step: int, total_steps: int, world: World) -> None:
        self._trainer, self._total, self._active = config.trainer, total_steps, world.rank == 0
        self._answers: list[tuple[int, list[Answer]]] = []  # of the first validation and the latest
        self._config = config
        self._world = world
        self._advice = Advice(config.generates, world.device.type == "cuda")
        self.problem: str | None = None  # the first fault that must end the run
        self._console = self._active and "console" in config.trainer.logger
        self._folder, self._boards, self._start = root(config.trainer), [], step
        self._watch = Watch(self._folder, config, total_steps)
        self._row: dict[str, Any] = {"step": None}  # the last line of metrics.jsonl
        self._row_start = 0
        if not self._active:
            return
        log.info(f"writing to {self._folder}")
        with self.writing(self._folder):
            _write_config(self._folder / "config.yaml", config)
            self._boards = open_boards(config, self._folder, step)
        if rows := read_metrics(self._folder):
            self._row = {k: math.nan if v is None else v for k, v in rows[-1].items()}
            self._row_start = (self._folder / METRICS).read_bytes().rfind(b"\n", 0, -1) + 1

    @contextmanager
    def writing(self, what: object) -> Iterator[None]:
        """Catch an error while writing `what`, and keep the first such message in `problem`.

        The training loop checks `problem` between steps, so that all ranks can save a checkpoint
        before they stop.
        """
        try:
            yield
        except Exception as error:  # the boards' libraries raise many kinds
            self.problem = self.problem or f"cannot write {what}: {error}"

    def record(self, step: int, metrics: dict[str, float]) -> None:
        """Add metrics to the step's line in metrics.jsonl, without showing them yet."""
        if not self._active:
            return
        path = self._folder / METRICS
        with self.writing(path), open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "wb") as file:
            if step != self._row["step"]:
                self._row, self._row_start = {"step": step}, file.seek(0, os.SEEK_END)
            self._row |= metrics
            file.seek(self._row_start)  # written over, so that no moment is without the line
            file.write(json.dumps(without_nan(self._row)).encode() + b"\n")
            file.truncate()
        if "train/num_gen_batches" in metrics:  # The advice is about generation.
            for text in self._advice.after_step(metrics):
                log.warning(text)

    def step(self, step: int, more: dict[str, float]) -> None:
        """Record `more` metrics for a step, then log all of its metrics to the enabled loggers."""
        self.record(step, more)
        metrics = {name: value for name, value in self._row.items() if name != "step"}
        for board in self._boards:
            with self.writing(f"to {type(board).__name__}"):
                board.log(step, metrics)
        if self._console:
            shown = LINE if step > self._start else {}  # a resumed step has not run again
            parts = [form.format(metrics[name]) for name, form in shown.items() if name in metrics]
            if shown:
                parts += tool_figures(metrics, self._config.rollout.multi_turn)
            held_out = defaultdict(list)  # by what is measured, over the data sources
            for name, value in metrics.items():
                if is_held_out_mean(name):
                    held_out[name.split("/")[-2]].append(value)
            for what in "loss", "accuracy":
                if f"val/{what}" in metrics:
                    held_out[what].append(metrics[f"val/{what}"])
            parts += [f"held-out {what} {fmean(values):.3f}" for what, values in held_out.items()]
            if unscored := count_unscored(metrics):
                parts.append(f"({unscored} without a score, counted as wrong)")
            parts += progress.steps.time_left()
            log.info("  ".join([f"step {step}/{self._total}", *parts]))
        if self._active and step > self._start:
            self._watch.look(step)

    def timeline(self, spans_by_rank: list[list[Span]]) -> None:
        if self._active:
            with self.writing(path := self._folder / "timeline.json"):
                extend_timeline(path, spans_by_rank)

    def remember_answers(self, step: int, trajectories: Sequence[Trajectory], decode: Any) -> None:
        """Gather validation responses on rank 0, if `trainer.log_val_generations` is set.

        The boards get that many. The first validation and the latest are kept for the console.
        In a run that only validates, responses without a score may set `problem`. Every rank must
        call this.
        """
        if self._trainer.val_only:
            config = self._config
            problem = validation_problem(trajectories, config.reward, config.rollout.agent)
            self.problem = self.problem or problem
        if self._trainer.log_val_generations:
            own = {
                index: _answer(each, decode)
                for index, each in enumerate(trajectories)
                if each.owner == self._world.rank
            }
            found = {i: a for share in self._world.gather_on_rank0(own) for i, a in share.items()}
            self._answers = [*self._answers[:1], (step, [found[index] for index in sorted(found)])]
            shown = self._answers[-1][1][: self._trainer.log_val_generations]
            for board in self._boards:
                with self.writing(f"to {type(board).__name__}"):
                    board.log_samples(step, shown)

    def show_answers(self) -> None:
        """Print the responses whose score rose most from the first validation to the last."""
        steps = [step for step, _ in self._answers]
        pairs = list(zip(*(answers for _, answers in self._answers), strict=True))
        pairs.sort(key=lambda answers: answers[0].score - answers[-1].score)
        for answers in pairs[: self._trainer.log_val_generations]:
            log.info(f"\nheld-out prompt: {answers[0].question!r}")
            labels = ["before", "after"] if len(answers) > 1 else ["answer"]
            for label, step, answer in zip(labels, steps, answers, strict=True):
                log.info(f"  {label} (step {step}, reward {answer.score:g}): {answer.text!r}")

    def close(self) -> None:
        for board in self._boards:
            with self.writing(f"to {type(board).__name__}"):
                board.close()
