"""Writing a step's or a validation's responses as JSON Lines."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hybrid3d.batch.segments import SegmentTokens, split
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.data.prompts import messages_checksum
from hybrid3d.errors import StepError
from hybrid3d.masking import mask_data
from hybrid3d.monitor.episodes import prompt_text, response_text, turns_of
from hybrid3d.monitor.images import describe_image
from hybrid3d.parallel_state.world import World
from hybrid3d.runs.folder import unused

CHUNK_TOKENS = 2**20  # rank 0 holds the lines of about this many tokens at a time


def without_nan(value: Any) -> Any:
    """Replace numbers that are not finite by None in nested data, as JSON has none of them."""
    if isinstance(value, dict):
        return {key: without_nan(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_nan(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _safe(fields: dict[str, Any]) -> dict[str, Any]:
    return mask_data(without_nan(fields))


def _lines(
    trajectory: Trajectory, step: int, place: int, decode: Callable[[np.ndarray], str]
) -> str:
    """Return a response's line. An episode has one for each of its segments."""
    if not (episode := trajectory.episode):
        return _line(trajectory, split(trajectory)[0], step, decode, {})
    lines = []
    shared = {"episode": f"{step}-{place}", "failure": episode.failure}
    for number, each in enumerate(split(trajectory)):
        own: dict[str, Any] = {
            "segment": number,
            "turns": turns_of(each, decode),
            "output": response_text(each, 0, len(each.tokens.ids), decode),
        }
        if number == 0:
            own["reward_inputs"] = _reward_inputs(trajectory)
        lines.append(_line(trajectory, each, step, decode, shared | own))
    return "".join(lines)


def _reward_inputs(trajectory: Trajectory) -> dict[str, Any] | None:
    """Return what `hybrid3d rescore` needs of an episode beside its tokens, unless it failed."""
    if not trajectory.episode or trajectory.failed:
        return None
    inputs = {
        "agent": trajectory.prompt.agent,
        "score": trajectory.episode.score,
        "text": trajectory.text,
        "extra_fields": dict(trajectory.extra_fields or {}),
    }
    try:
        return json.loads(json.dumps(inputs, default=_as_plain_data))
    except (TypeError, ValueError, RecursionError):  # An agent's fields may hold anything.
        return None


def _as_plain_data(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _line(
    trajectory: Trajectory,
    sequence: SegmentTokens,
    step: int,
    decode: Callable[[np.ndarray], str],
    more: dict[str, Any],
) -> str:
    prompt = trajectory.prompt
    tokens = sequence.tokens
    log_probs = tokens.log_probs.tolist()
    if sequence.images:
        more = more | {"images": [describe_image(each) for each in sequence.images]}
    record = _safe(
        {
            "score": trajectory.score,
            "input": prompt_text(sequence, decode),
            "output": trajectory.text,
            "gts": prompt.ground_truth,
            "step": step,
            "uid": f"{step}-{trajectory.group}",
            "data_source": prompt.data_source,
            "row": prompt.row,
            "prompt_checksum": messages_checksum(prompt),
            "advantage": trajectory.advantage,
            "finish_reason": trajectory.finish_reason,
            "num_turns": trajectory.num_turns,
            **more,
        }
    ) | {
        "prompt_ids": sequence.prompt_ids.tolist(),
        "response_ids": tokens.ids.tolist(),
        "response_mask": tokens.mask.astype(int).tolist(),
        "rollout_log_probs": log_probs
        if np.isfinite(tokens.log_probs).all()
        else without_nan(log_probs),
        "versions": tokens.versions.tolist(),
    }
    logged = _safe(trajectory.reward.logged)
    theirs = {f"reward/{key}" if key in record else key: value for key, value in logged.items()}
    return json.dumps(theirs | record, default=str) + "\n"


def _chunks(trajectories: Sequence[Trajectory]) -> Iterator[range]:
    start = tokens = 0
    for end, each in enumerate(trajectories, 1):
        tokens += len(each.prompt.ids) + each.length
        if tokens >= CHUNK_TOKENS or end == len(trajectories):
            yield range(start, end)
            start, tokens = end, 0


def dump(
    folder: str,
    step: int,
    trajectories: Sequence[Trajectory],
    decode: Callable[[np.ndarray], str],
    world: World,
    displace: bool = True,
) -> None:
    """Write the trajectories to `STEP.jsonl` in `folder`. Every rank must call this.

    Each rank formats the trajectories that it owns. Rank 0 alone writes them, since network file
    systems may mix up several writers' bytes. If writing fails, all ranks raise a StepError.

    If `STEP.jsonl` exists, `displace` renames it to `STEP.N.jsonl`; otherwise the new dump takes
    that name.
    """
    path = Path(folder).expanduser() / f"{step}.jsonl"

    def on_rank0(action: Callable[..., object], *arguments: Any) -> None:
        def attempt() -> None:
            try:
                action(*arguments)
            except OSError as error:
                raise StepError(f"cannot write {path}: {error.strerror}") from error

        world.broadcast_from_rank0(attempt)

    def make_way() -> None:
        nonlocal path
        if path.exists() and displace:
            path.rename(unused(path))
        path = unused(path) if path.exists() else path

    def append(shares: list[dict[int, str]]) -> None:
        with path.open("a") as file:
            file.writelines(line for _, line in sorted(x for s in shares for x in s.items()))

    on_rank0(make_way)
    for chunk in _chunks(trajectories):
        own = (index for index in chunk if trajectories[index].owner == world.rank)
        lines = {index: _lines(trajectories[index], step, index, decode) for index in own}
        on_rank0(append, world.gather_on_rank0(lines))
        world.watchdog.beat()
