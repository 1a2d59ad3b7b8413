"""Describes the report's charts as Plotly figures, which the page draws."""

import html
from collections.abc import Sequence
from math import isnan
from typing import Any

from plotly.colors import qualitative

from hybrid3d.report.run import Run

Chart = dict[str, Any]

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
DASHES = "solid", "dot", "dash", "dashdot"


def _colour(index: int) -> str:
    return qualitative.D3[index % len(qualitative.D3)]


def _label(runs: Sequence[Run], index: int, text: str) -> str:
    """Name a line, with its run's number if there are several. Plotly reads names as HTML."""
    return html.escape(f"run {index + 1} {text}" if len(runs) > 1 else text, quote=False)


def curves(runs: Sequence[Run]) -> list[Chart]:
    """Return a chart for each kind of metric that any of the runs has."""
    charts = []
    for title, wanted in CURVES.items():
        lines = []
        for index, run in enumerate(runs):
            names = [n for name in wanted for n in (run.names(name) if name[-1] == "/" else [name])]
            names = [name for name in names if name[:4] != "val-" or "/mean@" in name]
            found = {name: values for name in names[:MAX_LINES] if (values := run.series(name))}
            for place, (name, values) in enumerate(found.items()):
                style = {"color": _colour(place)}
                if len(runs) > 1:
                    style = {"color": _colour(index), "dash": DASHES[place % len(DASHES)]}
                lines.append(
                    {
                        "x": list(values),
                        "y": [float(f"{value:.5g}") for value in values.values()],
                        "name": _label(runs, index, name),
                        "mode": "lines+markers" if len(values) < 30 else "lines",
                        "line": style | {"width": 1.5},
                    }
                )
        charts += [{"title": title, "data": lines, "axis": "step"}] * bool(lines)
    return charts


def costs(runs: Sequence[Run]) -> list[Chart]:
    """Return bar charts of where the latest steps' time and memory went."""
    charts = []
    for title, labels, unit in ("A step's time", TIME, "seconds"), ("Peak memory", MEMORY, "GiB"):
        bars = []
        for index, run in enumerate(runs):
            means = {label: run.lately(name) for name, label in labels.items()}
            means = {label: mean for label, mean in means.items() if not isnan(mean)}
            bar = {"type": "bar", "orientation": "h", "marker": {"color": _colour(index)}}
            values = {"y": list(means), "x": list(means.values()), "name": _label(runs, index, "")}
            bars += [bar | values] * bool(means)
        charts += [{"title": title, "data": bars, "axis": unit}] * bool(bars)
    return charts
