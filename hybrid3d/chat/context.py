"""Checks that a rendered prompt holds all of its messages."""

import json
import re
from functools import cached_property
from typing import Any

from hybrid3d.chat import probes
from hybrid3d.chat.messages import (
    Message,
    calls_of,
    has_parts,
    is_image,
    make_call,
    parts_of,
    text_part,
    texts,
)
from hybrid3d.chat.template import Template
from hybrid3d.errors import InputError

# No template has this text of its own, and printing a list or a dict would escape its second line.
PLACEHOLDER = "Placeholder {}.{}\nfor 'the' \"text\""
THINKING_SWITCH = re.compile(r"/(?:no_)?think\b(?!>)")  # some templates act on it and remove it


class _Prompt:
    """A prompt in which texts are looked for, mostly in their order, so that it is read once."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    @cached_property
    def _dense(self) -> str:
        return "".join(self._text.split())

    def holds(self, text: str) -> bool:
        """Look for the text, allowing for changed whitespace and for quoting as a JSON string."""
        forms = text.strip(), json.dumps(text.strip(), ensure_ascii=False)[1:-1]
        nearby = self._at + 2 * len(forms[1]) + 1024
        for start, end in (self._at, nearby), (0, None):
            for form in forms:
                if (found := self._text.find(form, start, end)) >= 0:
                    self._at = found + len(form)
                    return True
        return all("".join(piece.split()) in self._dense for piece in THINKING_SWITCH.split(text))


class ContextCheck:
    """Raises an InputError if a template drops or alters a message, other than its reasoning.

    Searching the prompt for each message is not enough, since a short text can occur by chance. So
    each new sequence of roles is also rendered once with unique placeholder texts.
    """

    def __init__(self, template: Template) -> None:
        self._template = template
        self._content_is_thought = probes.takes_content_as_thought(template)
        self._shapes: set[int] = set()  # the hashes of those that have passed

    def check(self, where: str, messages: list[Message], prompt: str, /, **options: Any) -> None:
        """Check the `prompt` that the template made of these linked messages and options."""
        self._search(where, messages, prompt)
        shape = hash((bool(options.get("tools")), *map(_shape, messages)))
        if shape not in self._shapes:
            marked = [_with_placeholders(each, index) for index, each in enumerate(messages)]
            marked = self._template.spelling.link(marked)
            self._search(where, marked, self._template.apply(where, marked, **options), True)
            self._shapes.add(shape)

    def _search(self, where: str, messages: list[Message], text: str, marked: bool = False) -> None:
        prompt = _Prompt(text)
        for number, message in enumerate(messages, 1):
            name = f"message {number}, whose role is {message['role']!r:.200}"
            if not all(map(prompt.holds, self._required_texts(message))):
                if calls_of(message):
                    raise InputError(f"{where}: the chat template leaves out the content of {name}")
                raise InputError(
                    f"{where}: the chat template leaves out or alters {name}; most templates know "
                    "only the roles system, user, assistant and tool, and some only in that order"
                )
            for place, call in enumerate(calls_of(message), 1):
                function = call["function"]
                required = [function["name"], *(function["arguments"].values() if marked else [])]
                if not all(map(prompt.holds, required)):
                    raise InputError(
                        f"{where}: the chat template leaves out call {place} of {name}"
                    )

    def _required_texts(self, message: Message) -> list[str]:
        if message["role"] != "assistant":
            return texts(message)
        if self._content_is_thought and calls_of(message):
            return []
        return [text.rpartition("</think>")[2] for text in texts(message)]


def _shape(message: Message) -> tuple[Any, ...]:
    calls = (bool(call["function"].get("arguments")) for call in calls_of(message))
    parts = ("image" if is_image(part) else bool(part["text"]) for part in parts_of(message))
    return message["role"], has_parts(message), *parts, *message, *calls


def _with_placeholders(message: Message, index: int) -> Message:
    new = [
        part if is_image(part) else text_part(part["text"] and PLACEHOLDER.format(index, number))
        for number, part in enumerate(parts_of(message))
    ]
    if has_parts(message):
        message = message | {"content": new}
    elif new:
        message = message | {"content": new[0]["text"]}
    calls = []
    for place, call in enumerate(calls_of(message)):
        word = f"Qz7x{index}x{place}x"
        arguments = {"text": f"{word}value"} if call["function"].get("arguments") else {}
        calls.append(make_call(f"{word}name", arguments, call["id"]))
    return message | {"tool_calls": calls} if calls else message
