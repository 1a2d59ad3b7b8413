"""What a check returns, and how it says that it cannot tell."""

import shlex
from dataclasses import dataclass


class CannotTell(Exception):
    """The run lacks what a check needs. The message says what that is."""


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    evidence: str
    advice: str
    overrides: tuple[str, ...] = ()  # Each is one argument for the run's command.
    step: int | None = None  # The fault began at this step.
    metric: str | None = None  # This metric shows it.

    def lines(self) -> list[str]:
        """Return the finding as text, with its overrides quoted for a shell."""
        lines = [f"{self.title}. {self.evidence}", f"  {self.advice}"]
        if self.overrides:
            lines.append(f"  Add to the command: {shlex.join(self.overrides)}")
        return lines
