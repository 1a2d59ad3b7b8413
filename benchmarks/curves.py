"""Draw runs' held-out scores against steps and minutes: python -m benchmarks.curves PNG RUN ..."""

import argparse
from itertools import accumulate
from pathlib import Path

import matplotlib.pyplot as plt

from hybrid3d.commands.report.run import Run
from hybrid3d.runs.folder import held_out_score


def curve(run: Path) -> list[tuple[int, float, float]]:
    """Return each validation's step, the minutes of steps before it, and its held-out score."""
    rows = Run.read(run).rows
    minutes = accumulate(row.get("timing_s/step", 0) / 60 for row in rows)
    return [
        (row["step"], elapsed, score)
        for row, elapsed in zip(rows, minutes, strict=True)
        if (score := held_out_score(row)) is not None
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("runs", type=Path, nargs="+", help="each folder's name labels its curve")
    options = parser.parse_args()
    figure, (by_minutes, by_step) = plt.subplots(
        1, 2, figsize=(8, 2.8), sharey=True, layout="constrained"
    )
    for run in options.runs:
        steps, minutes, scores = zip(*curve(run), strict=True)
        by_minutes.plot(minutes, scores, marker="o")
        by_step.plot(steps, scores, marker="o", label=run.name)
    by_minutes.set(xlabel="minutes of steps", ylabel="held-out accuracy")
    by_step.set(xlabel="step")
    by_step.legend(frameon=False, loc="upper left")
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
