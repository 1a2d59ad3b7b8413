"""A tool's reply to the model: its parts, what went wrong if anything did, and its truncation."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from hybrid3d.chat.messages import text_part

Content = str | list[dict[str, Any]]  # of a message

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
    parts: tuple[
        dict[str, Any], ...
    ] = ()  # its texts and images in their order, if it has an image
    as_text: "Reply | None" = None  # what a job without a vision tower gets instead, if anything

    @classmethod
    def of(cls, parts: Sequence[dict[str, Any]], reward: float = 0.0) -> "Reply":
        has_image = any(part["type"] != "text" for part in parts)
        return cls(_text_in(parts), reward, parts=tuple(parts) if has_image else ())

    @property
    def images(self) -> list[dict[str, Any]]:
        return [part for part in self.parts if part["type"] != "text"]

    def content(self, text: str) -> Content:
        """Return it with its final text. One that was cut or masked follows all the images."""
        if not self.parts:
            return text
        if text == _text_in(self.parts):
            return list(self.parts)
        return [*self.images, text_part(text)]


def _text_in(parts: Sequence[dict[str, Any]]) -> str:
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


def failure(tool: str, event: str, cause: object) -> Reply:
    return Reply(f"Error executing tool '{tool}': {cause}", 0.0, (event,))


def shortened(reply: Reply, settings: Mapping[str, Any]) -> Reply:
    """Cut a reply's text as the keys under `multi_turn` say, and replace invalid Unicode."""
    text, events, limit = reply.text, reply.events, settings["max_tool_response_length"]
    if limit and len(text) > limit:
        text = TRUNCATIONS[settings["tool_response_truncate_side"]](text, limit)
        events += ("truncated_replies",)
    return reply._replace(text=text.encode(errors="replace").decode(), events=events)


@cache
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
