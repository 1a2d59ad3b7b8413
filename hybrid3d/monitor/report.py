"""What a run writes: the progress line, metrics.jsonl, TensorBoard and sample dumps."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from tqdm import tqdm

from hybrid3d.config import Config

log = logging.getLogger(__name__)

LOGGERS = "console", "tensorboard", "file"  # the last is metrics.jsonl, which is always written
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


def _set_aside(path: Path) -> None:
    """Keep an earlier run's file or folder as NAME.1, NAME.2, ..."""
    if path.exists():
        names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
        path.rename(next(name for name in names if not name.exists()))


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
        if others := [name for name in config.trainer.logger if name not in LOGGERS]:
            log.warning(f"no effect (not supported; see metrics.jsonl): trainer.logger={others}")
        for name in "metrics.jsonl", "config.yaml", "tensorboard":
            _set_aside(self._folder / name)
        text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        (self._folder / "config.yaml").write_text(text, "utf-8")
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
            held_out = [
                v for k, v in metrics.items() if k.startswith("val-core/") and "/mean@" in k
            ]
            parts += [f"held-out {fmean(held_out):.3f}"] if held_out else []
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
        with (Path(folder).expanduser() / f"{step}.jsonl").open("w") as file:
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
