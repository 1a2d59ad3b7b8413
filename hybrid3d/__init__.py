"""Post-training for language models; training and generation share one copy of the weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybrid3d.batch.batch import Batch, PerToken, Summary
    from hybrid3d.batch.generated import GeneratedBatch
    from hybrid3d.batch.ragged import Ragged
    from hybrid3d.batch.sample import Sample
    from hybrid3d.batch.trajectory import Trajectory
    from hybrid3d.data.prompts import Prompt
    from hybrid3d.errors import StepError
    from hybrid3d.fit import run
    from hybrid3d.session import Session
    from hybrid3d.training.objective import LossInput, Terms

__all__ = [
    "Batch",
    "GeneratedBatch",
    "LossInput",
    "PerToken",
    "Prompt",
    "Ragged",
    "Sample",
    "Session",
    "StepError",
    "Summary",
    "Terms",
    "Trajectory",
    "run",
]
__version__ = "0.1.0"

_MODULES = {
    "Batch": "batch.batch",
    "GeneratedBatch": "batch.generated",
    "LossInput": "training.objective",
    "PerToken": "batch.batch",
    "Prompt": "data.prompts",
    "Ragged": "batch.ragged",
    "Sample": "batch.sample",
    "Session": "session",
    "StepError": "errors",
    "Summary": "batch.batch",
    "Terms": "training.objective",
    "Trajectory": "batch.trajectory",
    "run": "fit",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `hybrid3d --help` and `plan` need no torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
