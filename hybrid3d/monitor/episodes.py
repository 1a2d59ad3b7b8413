"""What a run shows of agents' episodes: their metrics, and their turns as text."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np

from hybrid3d.batch.segments import SegmentTokens, split
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.monitor.images import labelled_text
from hybrid3d.vision.image import between, moved

EVENTS = [
    "tool_calls",
    "broken_calls",
    "dropped_calls",
    "unknown_tools",
    "tool_errors",
    "tool_timeouts",
    "tool_crashes",
    "truncated_replies",
    "close_errors",
]


def episode_metrics(trajectories: Sequence[Trajectory], validation: bool) -> dict[str, float]:
    """Return the numbers of turns and the counts under agent/, or nothing if no agent ran."""
    if not (episodes := [each.episode for each in trajectories if each.episode]):
        return {}
    turns = [each.num_turns for each in trajectories if not each.failed] or [0]
    series: dict[str, Sequence[float]] = {"val-aux/num_turns": turns}
    if not validation:
        series = {"training/num_turns": turns, "num_turns": turns}
        for name in "generate_sequences", "tool_calls":
            series[f"timing_s/agent_loop/{name}"] = [e.seconds.get(name, 0.0) for e in episodes]
    events: Counter[str] = Counter()
    for episode in episodes:
        events.update(episode.events)
    counts: dict[str, float] = {name: events[name] for name in EVENTS}
    counts["failed_episodes"] = sum(each.failed for each in trajectories)
    counts["restarts"] = sum(len(episode.segments) for episode in episodes)
    if events["repeated_tokens"]:
        counts["prefix_cache_hit_rate"] = events["cached_tokens"] / events["repeated_tokens"]
    metrics = {"val-aux/" * validation + f"agent/{name}": value for name, value in counts.items()}
    for name, values in series.items():
        metrics |= {f"{name}/min": min(values), f"{name}/max": max(values)}
        metrics[f"{name}/mean"] = fmean(values)
    return metrics


def prompt_text(sequence: SegmentTokens, decode: Callable[[np.ndarray], str]) -> str:
    images = between(sequence.images, 0, len(sequence.prompt_ids))
    return labelled_text(sequence.prompt_ids, images, decode)


def response_text(
    sequence: SegmentTokens, start: int, end: int, decode: Callable[[np.ndarray], str]
) -> str:
    """Return the text of these tokens of a response."""
    offset = len(sequence.prompt_ids)
    images = between(sequence.images, offset + start, offset + end)
    return labelled_text(sequence.tokens.ids[start:end], moved(images, -offset - start), decode)


def turns_of(sequence: SegmentTokens, decode: Callable[[np.ndarray], str]) -> list[dict[str, str]]:
    """Return the text of each run of sampled tokens, and of each run between those."""
    mask = sequence.tokens.mask
    starts = np.flatnonzero(np.diff(mask, prepend=~mask[:1])).tolist()
    return [
        {
            "role": "assistant" if mask[start] else "environment",
            "content": response_text(sequence, start, end, decode),
        }
        for start, end in pairwise([*starts, len(mask)])
    ]


def transcript(trajectory: Trajectory, decode: Callable[[np.ndarray], str]) -> str:
    """Return a response's text. That of an episode has a heading for each turn."""
    if not trajectory.episode:
        return trajectory.text or ""
    lines = []
    for number, sequence in enumerate(split(trajectory)):
        if number > 0:
            lines.append(f"[new history]\n{prompt_text(sequence, decode)}")
        lines += [f"[{turn['role']}]\n{turn['content']}" for turn in turns_of(sequence, decode)]
    return "\n".join(lines)
