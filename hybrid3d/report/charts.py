"""Draws the report's charts as SVG, which opens faster than a library that draws in the browser."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from itertools import product
from math import ceil, isnan
from statistics import median
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hybrid3d.report.run import Run
from hybrid3d.terminal import printable

Chart = dict[str, str]  # its title and its SVG
Lines = dict[str, dict[int, float]]  # each metric's values, by step

# Each chart's title, and its metrics. A name that ends with a slash stands for all under it.
CURVES = {
    "Reward": ["critic/score/mean"],
    "Held-out score": ["val-core/"],
    "Held-out reward, and its other keys": ["val-aux/"],
    "Tool calls in a step": [f"agent/tool_{kind}" for kind in ("calls", "errors", "timeouts")],
    "Loss": ["train/loss", "val/loss", "distillation/loss"],
    "Response length, in tokens": ["response_length/mean", "response_length/max"],
    "Entropy": ["actor/entropy"],
    "KL from the reference": ["actor/kl_loss", "actor/reward_kl_penalty"],
    "KL within a step, and from vLLM's policy": ["actor/ppo_kl", "rollout_corr/k3_kl"],
    "Equal groups and cut-off responses": [
        "reward/zero_variance_groups",
        "response/truncated_ratio",
    ],
    "Gradient norm": ["actor/grad_norm", "critic/grad_norm", "train/grad_norm"],
    "Gap between vLLM's and the trainer's log-probs": ["rollout/logprob_diff_mean"],
    "Tokens per second and rank": ["perf/throughput"],
}
PHASES = {
    "gen": "generation",
    "reward": "waiting for rewards",
    "ref": "reference",
    "teacher": "teachers",
    "values": "critic's values",
    "old_log_prob": "old log-probs",
    "adv": "advantages",
    "update_actor": "actor's update",
    "update_critic": "critic's update",
    "dump_rollout_generations": "dumps",
    "metrics": "metrics",
}
TIME = {f"timing_s/{phase}": label for phase, label in PHASES.items()}
MEMORY = {f"memory/peak_gb/{phase}": f"GPU: {label}" for phase, label in PHASES.items()}
MEMORY |= {"memory/kv_cache_gb": "KV cache", "perf/cpu_memory_used_gb": "host, whole node"}
MAX_LINES = 12  # of one run in one chart
MAX_MARKERS = 30  # on one line
LINE_STYLES = list(product(["", "x", "^"], ["solid", "dotted", "dashed", "dashdot"]))
LEGEND_COLUMNS = 60  # characters in a line of the legend
SPIKE = 100  # A chart whose largest value is this many times its median has a logarithmic axis.
STYLE: dict[str, Any] = {
    "text.parse_math": False,  # Metrics' names hold users' text.
    "svg.fonttype": "none",  # The browser sets the text, so it may be in any script.
    "font.size": 8,
    "lines.linewidth": 1,
    "lines.markersize": 3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}


def draw_charts(runs: Sequence[Run]) -> dict[str, list[Chart]]:
    """Return the charts of the page's two sections, whatever the user's matplotlibrc says."""
    with style.context(STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        sections = {"curves": curves(runs), "costs": costs(runs)}
        return {
            section: [{"title": title, "svg": _svg(axes)} for title, axes in charts.items()]
            for section, charts in sections.items()
        }


def _new_axes(xlabel: str, inches_high: float = 2.5) -> Axes:
    return Figure(figsize=(4.4, inches_high), layout="constrained").add_subplot(xlabel=xlabel)


def _svg(axes: Axes) -> str:
    """Write a chart with its legend below it, in a figure that is taller by the legend's lines."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    handles, labels = axes.get_legend_handles_labels()
    labels = [textwrap.fill(text, LEGEND_COLUMNS, break_on_hyphens=False) for text in labels]
    if labels:
        legend = figure.legend(handles, labels, loc="outside lower left")
        figure.set_figheight(
            figure.get_figheight() + legend.get_window_extent().height / figure.dpi
        )
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def curves(runs: Sequence[Run]) -> dict[str, Axes]:
    """Return a chart for each kind of metric that any of the runs has, by title."""
    found = {title: [_lines(run, wanted) for run in runs] for title, wanted in CURVES.items()}
    return {title: _plot(lines) for title, lines in found.items() if any(lines)}


def _lines(run: Run, wanted: Sequence[str]) -> Lines:
    names = [n for name in wanted for n in (run.names(name) if name[-1] == "/" else [name])]
    names = [name for name in names if name[:4] != "val-" or "/mean@" in name]
    return {name: values for name in names[:MAX_LINES] if (values := run.series(name))}


def _plot(lines_by_run: Sequence[Lines]) -> Axes:
    """Draw one chart. With several runs, colours tell the runs apart, and styles the metrics."""
    axes, plotted, several = _new_axes("step"), list[float](), len(lines_by_run) > 1
    names = list(dict.fromkeys(name for lines in lines_by_run for name in lines))
    for index, lines in enumerate(lines_by_run):
        for name, values in lines.items():
            plotted += values.values()
            place, label = names.index(name), printable(f"{name}, last {plotted[-1]:.5g}")
            marker, dashes = LINE_STYLES[place % len(LINE_STYLES) if several else 0]
            axes.plot(
                list(values),
                list(values.values()),
                label=f"run {index + 1} {label}" if several else label,
                color=f"C{index if several else place}",
                linestyle=dashes,
                marker=marker or ("o" if len(values) < MAX_MARKERS else ""),
                markevery=ceil(len(values) / MAX_MARKERS),
            )
    if min(plotted) > 0 and max(plotted) > SPIKE * median(plotted):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # The default writes math text.
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.grid()
    return axes


def costs(runs: Sequence[Run]) -> dict[str, Axes]:
    """Return bar charts of where the latest steps' time and memory went, by title."""
    charts, height = {}, 0.8 / len(runs)
    for title, labels, unit in ("A step's time", TIME, "seconds"), ("Peak memory", MEMORY, "GiB"):
        means = {label: [run.lately(name) for run in runs] for name, label in labels.items()}
        means = {label: each for label, each in means.items() if not all(map(isnan, each))}
        if not means:
            continue
        axes = charts[title] = _new_axes(unit, 0.6 + 0.18 * len(means) * len(runs))
        for index, widths in enumerate(zip(*means.values(), strict=True)):
            places = [row - 0.4 + index * height for row in range(len(means))]
            label = f"run {index + 1}" if len(runs) > 1 else None
            bars = axes.barh(places, widths, height, align="edge", label=label, color=f"C{index}")
            axes.bar_label(bars, fmt="{:.4g}", padding=2)
        axes.set_yticks(range(len(means)), list(means))
        axes.set_ylim(len(means) - 0.5, -0.5)
    return charts
