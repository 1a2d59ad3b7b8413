"""Shows the open phases from a thread: as bars on a terminal, and as plain lines in a log.

The watchdog does not follow this thread, so what it prints is no sign that the rank is alive.
"""

import atexit
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, TextIO

from hybrid3d import progress, screen
from hybrid3d.terminal import guard_console, printable

INTERVAL_S = 30.0  # A log gets a line when it has been silent for this long.
FIRST_LINE_SHARE = 1 / 3  # of the interval, as the launcher's silence may come before a rank's
FRAME_S = 0.5
LAST_FRAME_S = 1  # A terminal that is paused must not keep the process from ending.
BAR_COLUMNS = 20
LEAST_COLUMNS_FOR_BARS = 80


class Row(NamedTuple):
    """One line of the display. Its bar pulses if `total` is None."""

    text: str
    done: int
    total: int | None


def describe(phases: Sequence[progress.Phase]) -> list[Row]:
    """Return a row for the open phases, and one for the run's steps if it has any."""
    titled = [each for each in phases if each.title]
    titles = dict.fromkeys(each.title for each in titled)  # A phase may be opened again within it.
    parts = [" > ".join(titles) or "working"]
    for each in phases:
        parts += each.figures()
    if titled:
        parts.append(f"for {progress.duration(titled[-1].seconds)}")
    text = " ".join(printable(", ".join(parts)).split())
    measured = next((each for each in phases if each.total), phases[-1])
    rows = [Row(text, measured.done, measured.total or None)]
    steps = progress.steps
    if steps.total and steps.done <= steps.total:  # A user's own loop may go on for longer.
        parts = [f"{steps.done}/{steps.total} steps done", *steps.time_left()]
        rows.append(Row(", ".join(parts), steps.done, steps.total))
    return rows


class _Bars:
    """Renders rows with rich. Its `Live` is not used, as that allows only one writing process."""

    def __init__(self) -> None:
        from rich.console import Console  # A job that writes to a log never imports rich.

        self._console = Console(stderr=True, force_terminal=True, force_jupyter=False)

    def render(self, rows: Sequence[Row]) -> list[str]:
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table
        from rich.text import Text

        columns, lines = screen.size()
        width = max(1, columns - 1)  # Some terminals wrap a line that fills the last column.
        has_bars = columns >= LEAST_COLUMNS_FOR_BARS
        layout = [Column(no_wrap=True, overflow="crop", ratio=1)]
        if has_bars:
            layout.insert(0, Column(width=BAR_COLUMNS + 1))
        table = Table.grid(*layout, expand=True)
        for row in rows:
            text = Text(row.text)  # A plain string would be read as markup.
            if has_bars:
                table.add_row(ProgressBar(row.total, row.done, BAR_COLUMNS), text)
            else:
                table.add_row(text)
        self._console.size = width, lines
        with self._console.capture() as captured:
            self._console.print(table)
        return captured.get().splitlines()


class _Display:
    """The thread that shows progress. It shows nothing while no phase is open."""

    def __init__(self, to_stderr: bool) -> None:
        self._to_stderr = to_stderr
        self._bars = _Bars() if screen.can_draw_on(self._log) else None
        self._is_drawn = False
        self._stopped = threading.Event()
        self.next_line_at = time.monotonic() + FIRST_LINE_SHARE * INTERVAL_S
        self._thread = threading.Thread(target=self._run, name="progress", daemon=True)
        self._thread.start()

    @property
    def _log(self) -> TextIO:
        return sys.stderr if self._to_stderr else sys.stdout

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(LAST_FRAME_S)

    def _run(self) -> None:
        while not self._stopped.wait(min(FRAME_S, INTERVAL_S)):
            phases = progress.open_phases()
            if not phases:
                self._erase()
            elif self._bars and screen.can_draw_on(self._log) and screen.can_draw_on(sys.stderr):
                screen.draw(self._bars.render(describe(phases)))
                self._is_drawn = True
            elif time.monotonic() >= self.next_line_at:
                self._print_line(describe(phases))
        self._erase()

    def _erase(self) -> None:
        if self._is_drawn:
            screen.erase()
            self._is_drawn = False

    def _print_line(self, rows: Sequence[Row]) -> None:
        self.next_line_at = time.monotonic() + INTERVAL_S
        text = "; ".join(row.text for row in rows)
        with suppress(OSError, ValueError):  # A user's program may have closed the stream.
            self._log.write(f"progress: {text}\n")
            self._log.flush()


_display: _Display | None = None


def start(to_stderr: bool = False) -> None:
    """Show progress until `stop`. Plain lines go to standard output, unless `to_stderr`."""
    global _display
    stop()
    guard_console()
    _display = _Display(to_stderr)


@atexit.register
def stop() -> None:
    """Stop showing progress, and erase it from the terminal."""
    global _display
    display = _display
    _display = None
    if display:
        display.stop()


@contextmanager
def showing(title: str, wanted: bool = True, to_stderr: bool = True) -> Iterator[None]:
    """Show progress during one phase of a command that has no ranks, or none yet."""
    if wanted:
        start(to_stderr)
    try:
        with progress.phase(title):
            yield
    finally:
        stop()


def postpone_line() -> None:
    """Note that the log has just got a line, so that it needs none for a whole interval."""
    if display := _display:
        display.next_line_at = time.monotonic() + INTERVAL_S
