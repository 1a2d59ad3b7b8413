"""What a run writes: the progress line, metrics.jsonl, TensorBoard and sample dumps."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from hybrid3d.config import Config
from hybrid3d.config.load import dump_config

log = logging.getLogger(__name__)

OUTPUTS = "metrics.jsonl", "config.yaml", "tensorboard", "global_step_*"
LINE = {
    "critic/score/mean": "reward {:.3f}",
    "response_length/mean": "length {:.1f}",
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


def _unused(path: Path) -> Path:
    """NAME.1, NAME.2, ...: the first that does not exist."""
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    return next(name for name in names if not name.exists())


def _move_earlier_run_aside(folder: Path) -> None:
    if earlier := [path for pattern in OUTPUTS for path in folder.glob(pattern)]:
        (aside := _unused(folder / "earlier")).mkdir()
        for path in earlier:
            path.rename(aside / path.name)
        log.warning(f"an earlier run's output has been moved to {aside}")


class Report:
    """Does nothing unless `active`, which it is on one rank."""

    def __init__(
        self, config: Config, total_steps: int, decode: Callable[[Any], str], active: bool
    ) -> None:
        self._decode = decode
        self._trainer, self._total, self._active = config.trainer, total_steps, active
        self._answers: list[tuple[int, Sequence[Any]]] = []  # the first validation and the latest
        self._board: Any = None
        self._last: tuple[int, dict[str, float], int] = 0, {}, 0  # with its place in the file
        self._console = active and "console" in config.trainer.logger
        self._bar = tqdm(
            total=total_steps, unit="step", disable=None if self._console else True, leave=False
        )
        self._folder = Path(config.trainer.default_local_dir).expanduser()
        if not active:
            return
        _move_earlier_run_aside(self._folder)
        (self._folder / "config.yaml").write_text(dump_config(config), "utf-8")
        log.info(f"writing to {self._folder}")
        if "tensorboard" in config.trainer.logger:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(self._folder / "tensorboard")

    def step(self, step: int, metrics: dict[str, float]) -> None:
        if not self._active:
            return
        with (self._folder / "metrics.jsonl").open("a") as file:
            self._last = step, metrics, file.tell()
            file.write(_json_line({"step": step, **metrics}))
        if self._board:
            for name, value in metrics.items():
                self._board.add_scalar(name, value, step)
            self._board.flush()
        if self._console:
            parts = [form.format(metrics[name]) for name, form in LINE.items() if name in metrics]
            held_out = defaultdict(list)  # by what is measured, over the data sources
            for name, value in metrics.items():
                if name.startswith("val-core/") and "/mean@" in name:
                    held_out[name.split("/")[-2]].append(value)
            parts += [f"held-out {what} {fmean(values):.3f}" for what, values in held_out.items()]
            self._bar.update(step - self._bar.n)
            log.info("  ".join([f"step {step}/{self._total}", *parts]))

    def amend(self, more: dict[str, float]) -> None:
        """Add to the latest step, whose line is written again."""
        if self._active and more:
            step, metrics, start = self._last
            with (self._folder / "metrics.jsonl").open("a") as file:
                file.truncate(start)
            self.step(step, metrics | more)

    def samples(self, folder: str | None, step: int, samples: Sequence[Any]) -> None:
        if not (self._active and folder):
            return
        if (path := Path(folder).expanduser() / f"{step}.jsonl").exists():
            path.rename(_unused(path))
        with path.open("w") as file:
            for sample in samples:
                record = sample.details | {
                    "input": self._decode(sample.prompt.ids),
                    "output": sample.text,
                    "gts": sample.prompt.ground_truth,
                    "step": step,
                    "uid": f"{step}-{sample.group}",
                    "prompt_ids": sample.prompt.ids.tolist(),
                    "response_ids": sample.ids.tolist(),
                }
                file.write(_json_line(record))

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
        if self._board:
            self._board.close()
