"""Splits the text of a model's turn into its reasoning, its content and its calls."""

import re
from typing import NamedTuple

from hybrid3d.chat.calls import CallFormat, Found, find_calls
from hybrid3d.chat.messages import REASONING, Call, Message, Tools

CHANNEL = re.compile(r"(?:\A|<\|start\|>|<\|end\|>)((?:(?!<\|start\|>)[^\n]){0,200}?)<\|message\|>")


class ThinkTags(NamedTuple):
    """The markers around a turn's reasoning."""

    opening: str
    closing: str
    may_be_unopened: bool = False  # The family's models reason, and may leave the first tag out.

    def left_open_by(self, context: str) -> bool:
        return context.rstrip().endswith(self.opening)


THINK = ThinkTags("<think>", "</think>")
THINK_TAGS = THINK, ThinkTags("[THINK]", "[/THINK]")


class Parsed(NamedTuple):
    """The parts of a turn. A call that cannot be read counts as `broken`, and stays content."""

    reasoning: str
    content: str
    calls: list[Call]
    broken: int

    @property
    def message(self) -> Message:
        parts = {REASONING: self.reasoning, "content": self.content, "tool_calls": self.calls}
        return {"role": "assistant", **parts}


def read_turn(
    text: str, context: str, call_format: CallFormat, tags: ThinkTags, tools: Tools
) -> Parsed:
    """Read a turn that follows `context`, which may have opened its thought.

    A call within a thought is no call, but a thought that is never closed ends at the first one.
    """
    if call_format.has_channels:
        return _read_channels(text, call_format, tools)
    reasoning, answer = _split_thought(text, context, call_format, tags, tools)
    found, broken = find_calls(answer, call_format, tools)
    content = _outside(answer, found)
    if found:
        content = re.sub(call_format.wrapping, "", content)
    if answer != text or found:
        content = content.strip()
    return Parsed(reasoning.strip(), content, _calls(found), broken)


def _split_thought(
    text: str, context: str, call_format: CallFormat, tags: ThinkTags, tools: Tools
) -> tuple[str, str]:
    """Return a turn's reasoning without its tags, and all that follows it."""
    if text.lstrip().startswith(tags.opening) or tags.left_open_by(context):
        text = text.lstrip().removeprefix(tags.opening)
        thought, closed, answer = text.partition(tags.closing)
        if closed:
            return thought, answer
        found, _ = find_calls(text, call_format, tools)
        end = found[0].start if found else len(text)
        return re.sub(call_format.wrapping, "", text[:end]), text[end:]
    before, closed, _ = text.partition(tags.closing)
    already_closed = context.rstrip().endswith(tags.closing)
    if not (closed and tags.may_be_unopened) or already_closed or tags.opening in before:
        return "", text
    # Some models close a thought that nobody opened. The tag may also be in a call's arguments.
    found, _ = find_calls(text, call_format, tools)
    for tag in re.finditer(re.escape(tags.closing), text):
        if not any(each.start <= tag.start() < each.end for each in found):
            return text[: tag.start()], text[tag.end() :]
    return "", text


def _read_channels(text: str, call_format: CallFormat, tools: Tools) -> Parsed:
    """Read a turn of gpt-oss, which is a series of messages that each name their channel."""
    found, broken = find_calls(text, call_format, tools)
    unheaded, *messages = CHANNEL.split(_outside(text, found))
    reasoning: list[str] = []
    content = [unheaded]
    for header, body in zip(messages[::2], messages[1::2], strict=True):
        part = reasoning if re.search(r"<\|channel\|>\s*analysis", header) else content
        part.append(body.partition("<|end|>")[0])
    thought, said = ("\n".join(filter(None, part)) for part in (reasoning, content))
    return Parsed(thought, said, _calls(found), broken)


def _outside(text: str, found: list[Found]) -> str:
    starts = [0, *(each.end for each in found)]
    ends = [*(each.start for each in found), len(text)]
    return "".join(text[start:end] for start, end in zip(starts, ends, strict=True))


def _calls(found: list[Found]) -> list[Call]:
    return [call for each in found for call in each.calls]
