"""A tool's reply to the model: its text, what went wrong if anything did, and its truncation."""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

TRUNCATIONS: dict[str, Callable[[str, int], str]] = {
    "left": lambda text, limit: "(truncated)..." + text[-limit:],
    "right": lambda text, limit: text[:limit] + "...(truncated)",
    "middle": lambda text, limit: (
        text[: limit // 2] + "...(truncated)..." + text[len(text) - limit // 2 :]
    ),
}


class Reply(NamedTuple):
    text: str
    reward: float = 0.0
    events: tuple[str, ...] = ()  # the metrics under agent/ that count this call


def failure(tool: str, event: str, cause: object) -> Reply:
    return Reply(f"Error executing tool '{tool}': {cause}", 0.0, (event,))


def shortened(reply: Reply, settings: Mapping[str, Any]) -> Reply:
    """Cut a reply as the keys under `multi_turn` say, and replace what is not valid Unicode."""
    text, events, limit = reply.text, reply.events, settings["max_tool_response_length"]
    if limit and len(text) > limit:
        text = TRUNCATIONS[settings["tool_response_truncate_side"]](text, limit)
        events += ("truncated_replies",)
    return Reply(text.encode(errors="replace").decode(), reply.reward, events)


@cache
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
