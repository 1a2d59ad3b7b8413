"""Diagnoses a run while it trains."""

import logging
from pathlib import Path

from hybrid3d.config import Config
from hybrid3d.diagnosis.finding import Finding
from hybrid3d.diagnosis.history import History
from hybrid3d.diagnosis.verdict import diagnose
from hybrid3d.runs.folder import read_metrics

log = logging.getLogger(__name__)

LOOKS = 50  # At step N, looks are N over this apart, so that their cost per step does not grow.


class Watch:
    """Reads the metrics in a run's folder from time to time, and tells of each fault once."""

    def __init__(self, folder: Path, config: Config, total_steps: int) -> None:
        self._folder, self._config, self._total_steps = folder, config, total_steps
        self._next_look = 0
        self._told: dict[str, int] = {}  # This has the step at which each kind was last told.

    def look(self, step: int) -> None:
        """Warn of the findings that are new at this step, if a look is due."""
        if step < min(self._next_look, self._total_steps):
            return
        self._next_look = step + 1 + step // LOOKS
        try:
            rows = read_metrics(self._folder)
            verdict = diagnose(History(self._folder, self._config, rows, self._total_steps))
        except Exception as error:  # No fault in here is worth a run.
            log.warning(f"the run's metrics could not be checked: {error!r}")
            self._next_look = self._total_steps
            return
        for finding in filter(self._is_new, verdict.findings):
            self._told[finding.kind] = step
            log.warning("\n".join(finding.lines()))

    def _is_new(self, finding: Finding) -> bool:
        """Tell whether a kind of fault is new, or has begun again long after it was told."""
        if (told := self._told.get(finding.kind)) is None:
            return True
        return finding.step is not None and finding.step > 1.25 * told + 10
