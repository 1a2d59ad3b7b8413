"""PPO and GRPO for language models; training and generation share one copy of the weights."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybrid3d.session import Session

__all__ = ["Session"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Import `Session` on first use, so that `hybrid3d --help` and `plan` need no torch."""
    if name == "Session":
        from hybrid3d.session import Session

        return Session
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
