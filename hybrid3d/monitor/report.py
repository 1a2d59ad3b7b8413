"""What a run writes: the progress line, metrics.jsonl, the boards and sample dumps."""

import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from hybrid3d.config import Config
from hybrid3d.config.dump import dump_config
from hybrid3d.monitor.advice import Advice
from hybrid3d.monitor.boards import BOARDS, Span, extend_timeline
from hybrid3d.parallel_state.world import World
from hybrid3d.runs.folder import METRICS, read_metrics, root, unused

log = logging.getLogger(__name__)

LINE = {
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


def _json_line(record: dict[str, Any]) -> str:
    def finite(value: Any) -> Any:  # JSON has no NaN
        if isinstance(value, dict):
            return {key: finite(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [finite(inner) for inner in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(record), default=str) + "\n"


def dump_samples(
    folder: Path, step: int, samples: Sequence[Any], decode: Callable[[Any], str], replace: bool
) -> None:
    if (path := folder / f"{step}.jsonl").exists() and replace:
        path.rename(unused(path))
    path = unused(path) if path.exists() else path
    with path.open("w") as file:
        for sample in samples:
            record = sample.reward.logged | {
                "score": sample.score,
                "input": decode(sample.prompt.ids),
                "output": sample.text,
                "gts": sample.prompt.ground_truth,
                "step": step,
                "uid": f"{step}-{sample.group}",
                "prompt_ids": sample.prompt.ids.tolist(),
                "response_ids": sample.ids.tolist(),
            }
            file.write(_json_line(record))


class Report:
    """Acts on the first rank alone. `step` is the one that the run starts after."""

    def __init__(self, config: Config, step: int, total_steps: int, world: World) -> None:
        self._trainer, self._total, self._active = config.trainer, total_steps, world.rank == 0
        self._answers: list[tuple[int, Sequence[Any]]] = []  # the first validation and the latest
        self._advice = Advice(config, world.device.type == "cuda")
        self.problem: str | None = None  # the first failure to write
        self._console = self._active and "console" in config.trainer.logger
        quiet = None if self._console else True
        self._bar = tqdm(total=total_steps, initial=step, unit="step", disable=quiet, leave=False)
        self._folder, self._boards, self._start = root(config.trainer), [], step
        self._row: dict[str, Any] = {"step": None}  # the last line of metrics.jsonl
        self._row_start = 0
        if not self._active:
            return
        log.info(f"writing to {self._folder}")
        with self.writing(self._folder):
            (self._folder / "config.yaml").write_text(dump_config(config), "utf-8")
            chosen = (board for name, board in BOARDS.items() if name in config.trainer.logger)
            self._boards = [board(config, self._folder, step) for board in chosen]
        if rows := read_metrics(self._folder):
            self._row = {k: math.nan if v is None else v for k, v in rows[-1].items()}
            self._row_start = (self._folder / METRICS).read_bytes().rfind(b"\n", 0, -1) + 1

    @contextmanager
    def writing(self, what: object) -> Iterator[None]:
        """Note a failure as `problem`, so that the ranks can save together before they stop."""
        try:
            yield
        except Exception as error:  # the boards' libraries raise many kinds
            self.problem = self.problem or f"cannot write {what}: {error}"

    def record(self, step: int, metrics: dict[str, float]) -> None:
        """Add to the step's line in metrics.jsonl, and show nothing yet."""
        if not self._active:
            return
        path = self._folder / METRICS
        with self.writing(path), open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "wb") as file:
            if step != self._row["step"]:
                self._row, self._row_start = {"step": step}, file.seek(0, os.SEEK_END)
            self._row |= metrics
            file.seek(self._row_start)  # written over, so that no moment is without the line
            file.write(_json_line(self._row).encode())
            file.truncate()
        if "timing_s/step" in metrics:
            for text in self._advice.after_step(metrics):
                log.warning(text)

    def step(self, step: int, more: dict[str, float]) -> None:
        self.record(step, more)
        metrics = {name: value for name, value in self._row.items() if name != "step"}
        for board in self._boards:
            with self.writing(f"to {type(board).__name__}"):
                board.log(step, metrics)
        if self._console:
            shown = LINE if step > self._start else {}  # a resumed step has not run again
            parts = [form.format(metrics[name]) for name, form in shown.items() if name in metrics]
            held_out = defaultdict(list)  # by what is measured, over the data sources
            for name, value in metrics.items():
                if name.startswith("val-core/") and "/mean@" in name:
                    held_out[name.split("/")[-2]].append(value)
            parts += [f"held-out {what} {fmean(values):.3f}" for what, values in held_out.items()]
            self._bar.update(step - self._bar.n)
            log.info("  ".join([f"step {step}/{self._total}", *parts]))

    def timeline(self, spans_by_rank: list[list[Span]]) -> None:
        if self._active:
            with self.writing(path := self._folder / "timeline.json"):
                extend_timeline(path, spans_by_rank)

    def remember_answers(self, step: int, samples: Sequence[Any]) -> None:
        if self._trainer.log_val_generations:
            self._answers = [*self._answers[:1], (step, samples)]

    def show_answers(self) -> None:
        """The held-out answers that gained the most between the first validation and the last."""
        steps = [step for step, _ in self._answers]
        versions = list(zip(*(samples for _, samples in self._answers), strict=True))
        versions.sort(key=lambda samples: samples[0].score - samples[-1].score)
        for samples in versions[: self._trainer.log_val_generations]:
            log.info(f"\nheld-out prompt: {samples[0].prompt.messages[-1].get('content')!r}")
            labels = ["before", "after"] if len(samples) > 1 else ["answer"]
            for label, step, sample in zip(labels, steps, samples, strict=True):
                log.info(f"  {label} (step {step}, reward {sample.score:g}): {sample.text!r}")

    def close(self) -> None:
        self._bar.close()
        for board in self._boards:
            with self.writing(f"to {type(board).__name__}"):
                board.close()
