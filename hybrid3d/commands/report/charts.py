"""Says which metrics the report's charts show, and collects their values for `charts.js`."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from statistics import median
from typing import Any

from hybrid3d.commands.report.run import Run
from hybrid3d.terminal import printable

Chart = dict[str, Any]

# Each chart's title, and the patterns of its metrics. A metric is in the first chart that matches.
CURVES = {
    "Reward": ["critic/score/mean"],
    "Held-out score": ["val-core/*/mean@*"],
    "Held-out reward, and its other keys": ["val-aux/*/mean@*"],
    "Held-out responses without a score": ["val-aux/*/unscored/count"],
    "The reward's other keys": ["reward/*/mean"],
    "Reward of each data source": ["source/*/reward/mean"],
    "Loss": ["train/loss", "val/loss", "distillation/loss"],
    "Accuracy": ["train/accuracy", "val/accuracy"],
    "Margin of the chosen answer": ["train/margin", "val/margin"],
    "Log-prob of an answer": ["train/chosen_log_prob", "train/rejected_log_prob"],
    "Tool calls in a step": ["agent/tool_calls"],
    "Prefix cache's hit rate": ["*agent/prefix_cache_hit_rate"],
    "Faults of tools and episodes in a step": ["agent/*"],
    "Tools and episodes in validation": ["val-aux/agent/*"],
    "Turns in an episode": ["num_turns/mean", "num_turns/max", "val-aux/num_turns/mean"],
    "Response length, in tokens": ["response_length/mean", "response_length/max"],
    "Response length of each data source": ["source/*/response_length/mean"],
    "Entropy": ["actor/entropy"],
    "KL from the reference": ["actor/kl_loss", "actor/reward_kl_penalty"],
    "KL within a step, and from vLLM's policy": ["actor/ppo_kl", "rollout_corr/k3_kl"],
    "Equal groups and cut-off responses": [
        "reward/zero_variance_groups",
        "response/truncated_ratio",
    ],
    "Equal groups of each data source": ["source/*/zero_variance_groups"],
    "Prompts that count as solved": ["data/solved_ratio"],
    "Responses left out, and rewards that timed out": ["reward/left_out", "reward/timeouts"],
    "Gradient norm": ["actor/grad_norm", "critic/grad_norm", "train/grad_norm", "val/grad_norm"],
    "Learning rate": ["actor/lr", "critic/lr", "train/lr"],
    "Gap between vLLM's and the trainer's log-probs": ["rollout/logprob_diff_mean"],
}
PHASES = {
    "data": "reading rows",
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
    "testing": "validation",
    "save_checkpoint": "saving",
}
TIME = {f"timing_s/{phase}": label for phase, label in PHASES.items()}
MEMORY = {f"memory/peak_gb/{phase}": f"GPU: {label}" for phase, label in PHASES.items()}
MEMORY |= {"memory/kv_cache_gb": "KV cache", "perf/cpu_memory_used_gb": "host, whole node"}
COST_CURVES = {
    "Seconds in each phase": list(TIME),
    "Tokens per second and rank": ["perf/throughput"],
}
SPIKE = 100  # A chart whose largest value is this many times its median has a logarithmic axis.


def curves(runs: Sequence[Run], found_in: Sequence[str] = ()) -> list[Chart]:
    """Return a chart for each kind of metric that any of the runs has.

    `found_in` names the metrics of findings, which get a chart of their own if none has them.
    """
    drawn_with_costs = {name for names in COST_CURVES.values() for name in names}
    own = {name: [name] for name in found_in if name not in drawn_with_costs}
    return _line_charts(runs, CURVES | own)


def costs(runs: Sequence[Run]) -> list[Chart]:
    """Return the charts of where the runs' time and memory went."""
    bars = [
        _bar_chart(runs, "Seconds per step, over the whole run", TIME, _mean_per_step),
        _bar_chart(runs, "Peak memory, in GiB", MEMORY, _peak),
    ]
    return [chart for chart in bars if chart["labels"]] + _line_charts(runs, COST_CURVES)


def _line_charts(runs: Sequence[Run], patterns_by_title: Mapping[str, list[str]]) -> list[Chart]:
    left = list(dict.fromkeys(name for run in runs for name in run.names("")))
    charts = []
    for title, patterns in patterns_by_title.items():
        matches = (name for pattern in patterns for name in left if _matches(name, pattern))
        if names := list(dict.fromkeys(matches)):
            charts.append(_line_chart(runs, title, names))
            left = [name for name in left if name not in names]
    return charts


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _line_chart(runs: Sequence[Run], title: str, names: list[str]) -> Chart:
    lines = []
    plotted = []
    for index, run in enumerate(runs):
        for style, name in enumerate(names):
            if not (history := run.history(name)):
                continue
            plotted += [value for value in history.values() if value is not None]
            line = {
                "run": index,
                "metric": name,
                "label": TIME.get(name) or printable(name),
                "style": style,  # A metric looks the same in all runs.
                "steps": list(history),
                "values": [_rounded(value) for value in history.values()],
            }
            lines.append(line)
    has_spike = bool(plotted) and min(plotted) > 0 and max(plotted) > SPIKE * median(plotted)
    return {"title": title, "lines": lines, "logarithmic": has_spike}


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")


def _bar_chart(
    runs: Sequence[Run],
    title: str,
    labels: Mapping[str, str],
    summarise: Callable[[Run, str], float | None],
) -> Chart:
    names = [name for name in labels if any(run.series(name) for run in runs)]
    return {
        "title": title,
        "labels": [labels[name] for name in names],
        "bars": [[_rounded(summarise(run, name)) for name in names] for run in runs],
    }


def _mean_per_step(run: Run, name: str) -> float | None:
    """Share a phase's time among all steps, since validation and saving are in only some."""
    if not (seconds := run.series(name)):
        return None
    steps = sum(row["step"] > 0 for row in run.rows)
    return sum(seconds.values()) / max(steps, 1)


def _peak(run: Run, name: str) -> float | None:
    return max(run.series(name).values(), default=None)
