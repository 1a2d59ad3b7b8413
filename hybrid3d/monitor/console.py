"""Print log messages on the console, and word the tool figures of a step's line."""

import logging
import sys
from collections.abc import Mapping

from hybrid3d import display
from hybrid3d.config.schema import MultiTurn
from hybrid3d.terminal import guard_console, printable

FAILED_CALLS = "broken_calls", "unknown_tools", "tool_errors", "tool_timeouts", "tool_crashes"


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        prefix = "notice: " if warning else ""
        stream.write(printable(prefix + record.getMessage()) + "\n")
        stream.flush()
        if not warning:  # Standard error may go to another file.
            display.postpone_line()


def send_logs_to_console(rank: int) -> None:
    """Print hybrid3d's log on rank 0, and discard it on other ranks, which log the same.

    From now on, a console that is closed or on a full disk does not stop training.
    """
    guard_console()
    logger = logging.getLogger("hybrid3d")
    logger.handlers = [_Console() if rank == 0 else logging.NullHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def tool_figures(metrics: Mapping[str, float], tools: MultiTurn) -> list[str]:
    """Return what a step's line says of its tool calls, which is nothing in a job without tools."""
    calls = metrics.get("agent/tool_calls")
    if calls is None or not (calls or tools.has_tools):
        return []
    failed = sum(metrics[f"agent/{name}"] for name in FAILED_CALLS)
    return [
        f"tool calls {calls:,.0f}",
        f"failed {failed:,.0f}",
        f"in tools {metrics['timing_s/agent_loop/tool_calls/mean']:.1f} s/episode",
    ]
