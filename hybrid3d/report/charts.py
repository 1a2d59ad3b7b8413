"""Draws the report's charts as SVG, which opens faster than a library that draws in the browser."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from math import isnan
from statistics import median
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hybrid3d.report.run import Run
from hybrid3d.terminal import printable

Chart = dict[str, str]  # its title and its SVG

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
DASHES = "solid", "dotted", "dashed", "dashdot"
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
    charts, several = {}, len(runs) > 1
    for title, wanted in CURVES.items():
        axes, plotted = _new_axes("step"), list[float]()
        for index, run in enumerate(runs):
            names = [n for name in wanted for n in (run.names(name) if name[-1] == "/" else [name])]
            names = [name for name in names if name[:4] != "val-" or "/mean@" in name]
            found = {name: values for name in names[:MAX_LINES] if (values := run.series(name))}
            for place, (name, values) in enumerate(found.items()):
                plotted += values.values()
                label = printable(f"{name}, last {plotted[-1]:.5g}")
                axes.plot(
                    list(values),
                    list(values.values()),
                    label=f"run {index + 1} {label}" if several else label,
                    color=f"C{index if several else place}",
                    linestyle=DASHES[place % len(DASHES) if several else 0],
                    marker="o" if len(values) < 30 else "",
                )
        if plotted:
            if min(plotted) > 0 and max(plotted) > SPIKE * median(plotted):
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")  # The default writes math text.
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.grid()
            charts[title] = axes
    return charts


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
