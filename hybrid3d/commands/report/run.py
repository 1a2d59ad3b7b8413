"""Reads what a run, finished or not, has written to its folder."""

from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d.config import Config
from hybrid3d.config.load import read_recorded_config
from hybrid3d.errors import InputError
from hybrid3d.monitor.excerpts import finite
from hybrid3d.runs.folder import METRICS, dump_folder, read_metrics


class Run(NamedTuple):
    folder: Path
    config: Config
    rows: list[dict[str, Any]]  # of metrics.jsonl

    @classmethod
    def read(cls, folder: Path) -> "Run":
        if not folder.exists():
            raise InputError(f"there is no folder {folder}")
        if not (folder / "config.yaml").is_file():
            raise InputError(f"{folder} is no run's folder: it has no config.yaml")
        rows = [row for row in read_metrics(folder) if isinstance(row, dict) and "step" in row]
        if not rows:
            raise InputError(f"{folder / METRICS} has no step yet")
        return cls(folder, read_recorded_config(folder / "config.yaml"), rows)

    @property
    def last_step(self) -> int:
        return self.rows[-1]["step"]

    @property
    def has_responses(self) -> bool:
        """Whether the run samples responses, which SFT and preference runs do not."""
        return not any("train/loss" in row or "val/loss" in row for row in self.rows)

    def history(self, name: str) -> dict[int, float | None]:
        """Return a metric by step, with None where it was logged as NaN or infinite."""
        return {row["step"]: finite(row[name]) for row in self.rows if name in row}

    def series(self, name: str) -> dict[int, float]:
        """Return a metric's finite values by step."""
        return {step: value for step, value in self.history(name).items() if value is not None}

    def names(self, prefix: str) -> list[str]:
        return list(dict.fromkeys(n for row in self.rows for n in row if n.startswith(prefix)))

    def dumps(self, key: str) -> Path | None:
        return dump_folder(self.folder, self.config.trainer, key)
