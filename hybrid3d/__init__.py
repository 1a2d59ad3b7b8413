"""Post-training for language models; training and generation share one copy of the weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybrid3d.batch.sample import Sample
    from hybrid3d.fit import run
    from hybrid3d.session import Session
    from hybrid3d.training.objective import Terms

__all__ = ["Sample", "Session", "Terms", "run"]
__version__ = "0.1.0"

_MODULES = {
    "Sample": "batch.sample",
    "Session": "session",
    "Terms": "training.objective",
    "run": "fit",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `hybrid3d --help` and `plan` need no torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
