"""Applying a chat template, and checking that the prompt holds every message's text."""

import json
import re
from typing import Any

from hybrid3d.data.messages import Message, has_parts, join_parts, texts
from hybrid3d.errors import InputError

# No template has this text of its own, and printing a list or a dict would escape its second line.
PLACEHOLDER = "Placeholder {}.{}\nfor 'the' \"text\""
THINKING_SWITCH = re.compile(r"/(?:no_)?think\b(?!>)")  # some templates act on it and remove it


class ChatTemplate:
    """Applies a chat template, and raises an InputError if it drops or alters a message.

    Searching the prompt for each message is not enough, since a short text can occur by chance. So
    each new sequence of roles is also rendered once with unique placeholder texts. That also shows
    whether the template accepts content that is a list of text parts.
    """

    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options | {"tokenize": False}
        self._reads_parts: dict[tuple[Any, ...], bool] = {}

    def render(self, where: str, messages: list[Message], tools: Any = None, **more: Any) -> str:
        """Return the prompt's text. `where` names the chat in errors, and `more` are options."""
        shape = tuple((m["role"], has_parts(m), *map(bool, texts(m)), *m) for m in messages)
        if shape not in self._reads_parts:
            self._reads_parts[shape] = self._try_placeholders(where, messages)
        chat = messages if self._reads_parts[shape] else join_parts(messages)
        return self._apply_and_check(where, chat, **more | ({"tools": tools} if tools else {}))

    def _try_placeholders(self, where: str, messages: list[Message]) -> bool:
        """Render the chat with placeholder texts, and return whether all appear in the prompt.

        False means that lists of text parts must first be joined into strings. If the template
        drops a message even then, raise an InputError.
        """
        chat = [_with_placeholders(message, index) for index, message in enumerate(messages)]
        try:
            prompt = self._apply(where, chat)
        except InputError:  # it may have added a list to a string
            prompt = ""
        if prompt and all(text in prompt for message in chat for text in texts(message)):
            return True
        self._apply_and_check(where, join_parts(chat))
        return False

    def _apply_and_check(self, where: str, messages: list[Message], **more: Any) -> str:
        prompt = self._apply(where, messages, **more)
        for number, message in enumerate(messages, 1):
            if not all(contains(prompt, text) for text in _required_texts(message)):
                raise InputError(
                    f"{where}: the chat template leaves out or alters message {number}, whose role "
                    f"is {message['role']!r:.200}; most templates know only the roles system, "
                    "user, assistant and tool, and some only in that order"
                )
        return prompt

    def _apply(self, where: str, messages: list[Message], **more: Any) -> str:
        try:
            prompt = self._tokenizer.apply_chat_template(messages, **self._options | more)
            prompt.encode()  # JSON can hold half a surrogate pair, and the tokenizer cannot
        except Exception as error:  # a template can raise anything
            raise InputError(f"{where}: the chat template failed: {error!s:.500}") from error
        return prompt


def _with_placeholders(message: Message, index: int) -> Message:
    new = [text and PLACEHOLDER.format(index, part) for part, text in enumerate(texts(message))]
    if has_parts(message):
        return message | {"content": [{"type": "text", "text": text} for text in new]}
    return message | {"content": new[0]} if new else message


def _required_texts(message: Message) -> list[str]:
    """Return the strings of a message that must appear in the rendered prompt.

    They are its text and the names of the tools that it calls. An assistant's reasoning, up to
    `</think>`, is not required.
    """
    required = texts(message)
    if message["role"] == "assistant":
        required = [text.rpartition("</think>")[2] for text in required]
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else []:
        match call:
            case {"function": {"name": str(name)}} | {"name": str(name)}:
                required.append(name)
    return required


def contains(prompt: str, text: str) -> bool:
    """Look for the text, allowing for changed whitespace and for quoting as a JSON string."""
    if text.strip() in prompt or json.dumps(text.strip(), ensure_ascii=False)[1:-1] in prompt:
        return True
    dense = "".join(prompt.split())
    return all("".join(piece.split()) in dense for piece in THINKING_SWITCH.split(text))
